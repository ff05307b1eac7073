"""Serves any model as it is: torch-model-archiver --handler handlers/tensor_handler.py ..."""

import tensorferry


class Handler(tensorferry.TensorHandler):
    """TorchServe needs exactly one class to be defined in this file."""
