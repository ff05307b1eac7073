"""All that relies on TorchServe's private parts. tests/test_ts_internals.py checks each."""

from __future__ import annotations

import socket
import sys
from collections.abc import Callable
from typing import Any

from ts.model_loader import TsModelLoader
from ts.service import Service
from ts.torch_handler.request_envelope.base import BaseEnvelope

EntryPoints = tuple[Any, Any]  # the handler's `handle` and `initialize`

WORKER_SCRIPT = "model_service_worker.py"


class Loader(TsModelLoader):  # type: ignore[misc]
    """TorchServe's loader, with the handler's entry points passed through `wrap`."""

    def __init__(self, wrap: Callable[[Any, Any], EntryPoints]) -> None:
        self._wrap = wrap

    def _load_default_handler(self, handler: str) -> Any:
        """TorchServe calls this after any ImportError, and would hide that error behind its own."""
        cause = sys.exc_info()[1]
        if not handler.isidentifier() and cause:
            raise cause
        return super()._load_default_handler(handler)

    def _get_class_entry_point(self, *where: Any) -> EntryPoints:
        return self._wrap(*super()._get_class_entry_point(*where))

    def _get_function_entry_point(self, *where: Any) -> EntryPoints:
        return self._wrap(*super()._get_function_entry_point(*where))


def entry_point(service: Service) -> Any:
    """What the service calls with each batch."""
    return service._entry_point


def remove_envelope(service: Service) -> str | None:
    """Take the `service_envelope` from around the handler, and return its name."""
    envelope = getattr(service._entry_point, "__self__", None)
    if not isinstance(envelope, BaseEnvelope):
        return None
    service._entry_point = envelope._handle_fn
    return str(type(envelope).__module__.rpartition(".")[2])


def is_torchserves_worker() -> bool:
    """False in `pack`'s trial, and in a test."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    return script.endswith(WORKER_SCRIPT)


def once_loaded(callback: Callable[[Service], None]) -> None:
    """A handler is not given its `Service`, but the worker hands that its socket after loading."""
    set_socket = Service.set_cl_socket

    def set_socket_and_tell(service: Service, connection: socket.socket) -> None:
        set_socket(service, connection)
        callback(service)

    Service.set_cl_socket = set_socket_and_tell
