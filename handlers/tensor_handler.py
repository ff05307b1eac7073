"""Serves any model as it is: torch-model-archiver --handler handlers/tensor_handler.py ..."""

import tensorferry


class Handler(tensorferry.TensorHandler):
    """TorchServe wants exactly one class defined in this file."""
