"""Tensors through TorchServe as raw bytes."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorferry.errors import (
    DecodeError,
    EncodeError,
    Error,
    InferenceError,
    InvalidInput,
    ModelNotFound,
    Timeout,
    TooLarge,
    Unauthorized,
    Unavailable,
)

__version__ = "0.1.0"

__all__ = [
    "Client",
    "DecodeError",
    "EncodeError",
    "Error",
    "InferenceError",
    "InvalidInput",
    "ModelNotFound",
    "TensorHandler",
    "Timeout",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "decode",
    "encode",
]

# Imported on first use, so that a worker never loads gRPC and a caller never loads TorchServe.
_HOMES = {
    "Client": "client.blocking",
    "TensorHandler": "handler.base",
    "decode": "wire.decoder",
    "encode": "wire.encoder",
}

if TYPE_CHECKING:
    from tensorferry.client.blocking import Client
    from tensorferry.handler.base import TensorHandler
    from tensorferry.wire.decoder import decode
    from tensorferry.wire.encoder import encode
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
