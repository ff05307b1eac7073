"""Checks that a model's handler answers. Imports no torch, so that health probes start fast."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from tensorferry.client.call import Call
from tensorferry.client.grpc.channels import Channels, Credentials
from tensorferry.client.replicas import KeyFile, Replicas
from tensorferry.client.retries import QueueFull, RetryNow
from tensorferry.client.runtimes import run_now
from tensorferry.errors import InferenceError, InvalidInput, Timeout, quoted
from tensorferry.protocol.service import PADDING_FIELD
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
        self._channels = Channels(credentials)
        self._replicas = Replicas(self._channels, address, None, key_file, options or {})

    def ask(self, model: str, version: str | None, timeout: float | None, padding: int = 0) -> None:
        """Return if the handler answers, in whatever way. `padding` adds bytes to the request."""
        call, transport = Call(model, version, timeout), run_now(self._replicas.pick()).grpc
        fields = {"data": _QUESTION, **({PADDING_FIELD: bytes(padding)} if padding else {})}
        # Retry on a full queue: it drains if the workers are busy, but not if they are dead.
        while call.left() > 0:
            try:
                with contextlib.suppress(InferenceError, InvalidInput):  # another kind of handler
                    run_now(transport.before_probe(call))
                    run_now(transport.send_fields(call, fields))
                return
            except (RetryNow, QueueFull):
                time.sleep(_PAUSE_S)
            except Timeout:
                break
        raise Timeout(
            f"no worker of {quoted(model)} answered within {timeout or 0:g} s: the workers are "
            "loading, busy or dead, even if the server's Ping reports Healthy"
        )

    def close(self) -> None:
        run_now(self._channels.close())
