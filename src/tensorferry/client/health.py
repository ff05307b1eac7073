"""One question to a model's handler. It needs no torch, so that it starts fast enough to probe."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from tensorferry.client.grpc import envelope
from tensorferry.client.grpc.channels import Credentials, Transport, run_now
from tensorferry.client.grpc.statuses import QueueFull
from tensorferry.client.grpc.transport import Call, Link, StartOver
from tensorferry.client.replicas import KeyFile, Replicas
from tensorferry.errors import InferenceError, InvalidInput, Timeout, quoted
from tensorferry.wire.header import write_header

_PAUSE_S = 0.01
_QUESTION = write_header({}, {"value": None, "call": {"ask": "ready"}})


class Prober:
    def __init__(
        self,
        address: str,
        *,
        key_file: KeyFile | None = None,
        credentials: Credentials = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._transport = Transport(credentials)
        secure = bool(credentials)
        self._replicas = Replicas(address, None, key_file, options or {}, secure=secure)

    def ask(self, model: str, version: str | None, timeout: float | None, ballast: int = 0) -> None:
        """Return if the handler answers, in whatever way. `ballast` adds bytes to the request."""
        call = Call(model, version, timeout)
        fields = {"data": _QUESTION, **({"ballast": bytes(ballast)} if ballast else {})}
        link = Link(self._transport, run_now(self._replicas.pick(self._transport)), call)
        request = envelope.request_of_fields(model, call.version, fields)
        try:
            run_now(_get_through(link, request))
        except (InferenceError, InvalidInput):
            pass  # another kind of handler, but one that is alive
        except Timeout:
            raise Timeout(
                f"no worker of {quoted(model)} answered within {timeout:g} s: it is loading, "
                "busy, or dead, whatever TorchServe's Ping says"
            ) from None

    def close(self) -> None:
        run_now(self._transport.close())


async def _get_through(link: Link, request: bytes) -> None:
    """A busy server's queue has room now and then. That of a dead worker never does."""
    while link.call.left() > 0:
        with contextlib.suppress(StartOver, QueueFull):
            await link.send(request)
            return
        time.sleep(_PAUSE_S)
    raise Timeout
