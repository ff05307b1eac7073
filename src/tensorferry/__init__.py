"""Serve PyTorch models, and call them with tensors as raw bytes."""

from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING

from tensorferry import packages
from tensorferry.errors import (
    DecodeError,
    EncodeError,
    Error,
    InferenceError,
    InvalidInput,
    ModelNotFound,
    SessionLost,
    Timeout,
    TooLarge,
    Unauthorized,
    Unavailable,
)

__version__ = "0.3.0"

__all__ = [
    "AsyncClient",
    "Client",
    "DecodeError",
    "EncodeError",
    "Error",
    "InferenceError",
    "InvalidInput",
    "ModelNotFound",
    "Server",
    "SessionLost",
    "Signature",
    "Spec",
    "TensorHandler",
    "Timeout",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "decode",
    "encode",
    "load",
    "pack",
    "ray_application",
    "ray_servicer",
    "serve",
]

# Imported on first use, so that a worker never loads gRPC and a caller never loads TorchServe.
_HOMES = {
    "AsyncClient": "client.asynchronous",
    "Client": "client.blocking",
    "Server": "engines.server",
    "Signature": "wire.signature",
    "Spec": "wire.signature",
    "TensorHandler": "worker.handler",
    "decode": "wire.decoder",
    "encode": "wire.encoder",
    "load": "archive.loading",
    "pack": "archive.packing",
    "ray_application": "engines.ray.application",
    "ray_servicer": "engines.ray.rpc",
    "serve": "engines.launch",
}
_MODEL_SIDE = {name for name, home in _HOMES.items() if not home.startswith(("client.", "wire."))}

if TYPE_CHECKING:
    from tensorferry.archive.loading import load
    from tensorferry.archive.packing import pack
    from tensorferry.client.asynchronous import AsyncClient
    from tensorferry.client.blocking import Client
    from tensorferry.engines.launch import serve
    from tensorferry.engines.ray.application import ray_application
    from tensorferry.engines.ray.rpc import ray_servicer
    from tensorferry.engines.server import Server
    from tensorferry.wire.decoder import decode
    from tensorferry.wire.encoder import encode
    from tensorferry.wire.signature import Signature, Spec
    from tensorferry.worker.handler import TensorHandler
else:
    _NOT_CARRIED = {name for name, home in _HOMES.items() if not packages.is_carried(home)}
    __all__ = [name for name in __all__ if name not in _NOT_CARRIED]
    if not packages.has_model_side():  # so that help() and `import *` work with the client alone
        __all__ = [name for name in __all__ if name not in _MODEL_SIDE]

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name in _NOT_CARRIED:
            raise Error(
                f"tensorferry.{name} is not in the copy of tensorferry that an archive carries for "
                "TorchServe. Serve the archive on the native engine, or install tensorferry on "
                "the server and make the archive with torch-model-archiver"
            )
        explained = packages.importing_model_side if name in _MODEL_SIDE else nullcontext
        with explained(f"{__name__}.{name}"):
            globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
