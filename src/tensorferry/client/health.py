"""Checks that a model is ready. Imports no torch, so that health probes start fast."""

from __future__ import annotations

import contextlib
import functools
import http
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any

from tensorferry.client.addresses import KeyFile, Peer, Resolver
from tensorferry.client.call import Call
from tensorferry.client.direct.dialer import Dialer, NotOffered
from tensorferry.client.grpc.channels import Channels
from tensorferry.client.grpc.rpcs import Rpcs
from tensorferry.client.retries import QueueFull, RetryNow
from tensorferry.client.runtimes import run_now
from tensorferry.client.tls import Credentials, Tls
from tensorferry.errors import (
    InferenceError,
    InvalidInput,
    ModelNotFound,
    Timeout,
    Unavailable,
    quoted,
)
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
        certificate: KeyFile | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._tls = Tls(credentials, certificate)
        self._channels = Channels(self._tls)
        self._resolver = Resolver(address, None, key_file, options or {})
        self._takes_probes: set[tuple[str, str]] = set()  # finding that out is slow

    @functools.cached_property
    def _peer(self) -> Peer:
        run_now(self._resolver.look_up(self._channels.runtime))
        return self._resolver.peers[0]

    def check(self, model: str, version: str | None, timeout: float | None) -> None:
        """Raises unless the model is ready. A native server says so itself, without a key."""
        call = Call(model, version, timeout)
        names = [urllib.parse.quote(name, "", errors="replace") for name in (model, call.version)]
        path = f"/v2/models/{names[0]}/versions/{names[1]}" if version else f"/v2/models/{names[0]}"
        try:
            dialer = Dialer(self._channels.runtime, self._peer, self._tls)
            status = run_now(dialer.status_of(call, f"{path if model else '/v2/health'}/ready"))
        except NotOffered as refusal:
            if not model and not refusal.is_certain:
                raise Unavailable(str(refusal)) from None
            if not model:
                raise InvalidInput(
                    "only a native server says whether it is ready; name a model"
                ) from None
            self.ask(model, version, timeout)
            return
        server = dialer.server
        if status == http.HTTPStatus.NOT_FOUND:
            which = f" in version {quoted(version)}" if version else ""
            raise ModelNotFound(f"{server} has no model {quoted(model)}{which}")
        if status != http.HTTPStatus.OK:
            what = f"model {quoted(model)} of {server}" if model else server
            raise Unavailable(f"{what} is not ready: it is loading, failing or stopping")

    def ask(self, model: str, version: str | None, timeout: float | None, padding: int = 0) -> None:
        """Return if the handler answers, in whatever way. `padding` adds bytes to the request."""
        call = Call(model, version, timeout)
        rpcs = Rpcs(self._channels, self._peer)
        fields = {"data": _QUESTION, **({PADDING_FIELD: bytes(padding)} if padding else {})}
        # Retry on a full queue: it drains if the workers are busy, but not if they are dead.
        while call.left() > 0:
            try:
                with contextlib.suppress(InferenceError, InvalidInput):  # another kind of handler
                    if (model, call.version) not in self._takes_probes:
                        run_now(rpcs.before_probe(call))
                        self._takes_probes.add((model, call.version))
                    run_now(rpcs.send_fields(call, fields))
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
