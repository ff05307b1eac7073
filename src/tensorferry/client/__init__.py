"""Runs inside the caller. Never imports TorchServe.

blocking.py, asynchronous.py   the public methods
core.py                        makes a `Call`, and tries it until retries.py says to stop
replicas.py                    picks a server, and the transport that it takes
transport.py                   one try, by direct/ or by grpc/
"""

import os
import sys

# Python 3.9's subprocess forks and then closes the child's descriptors, which can make gRPC's
# default poller abort the child. Some releases of gRPC choose their poller when they are imported.
if sys.version_info < (3, 10):
    os.environ.setdefault("GRPC_POLL_STRATEGY", "poll")
