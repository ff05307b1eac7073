"""`TensorHandler`, and the hosts that bring it calls: in a server's worker, or in `load`."""

import os

# TorchServe's BaseHandler imports ONNX Runtime, which would send reports to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
