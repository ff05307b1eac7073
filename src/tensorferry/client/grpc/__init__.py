"""The transport over TorchServe's own RPCs. Protobuf and gRPC's statuses end here."""

import os
import sys

# Python 3.9's subprocess forks and then closes the child's descriptors, which can make gRPC's
# default poller abort the child. Some releases of gRPC choose their poller when they are imported.
if sys.version_info < (3, 10):
    os.environ.setdefault("GRPC_POLL_STRATEGY", "poll")
