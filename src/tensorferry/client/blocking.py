"""The blocking client."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import grpc
import torch

from tensorferry.client import calls, envelope, statuses
from tensorferry.client.auth import Auth, is_loopback
from tensorferry.errors import Error, Timeout, Unavailable, quoted
from tensorferry.wire.signature import Signature

_UNSET: Any = object()
_RETRY_PAUSE_S = 0.05
_DEADLINE_SLACK_S = 0.005
_FOR_EVER_S = 10**8  # gRPC overflows on longer ones, and times out at once
_FRONTEND_WARMUP_CALLS = 300

_CHANNEL_OPTIONS = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    # gRPC's own backoff grows to two minutes, long after a server has come back.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
}


class Client:
    """Calls models on a TorchServe over gRPC. One client can serve many threads.

    `timeout` is in seconds, for each call; None waits for ever. With neither `token` nor
    `key_file`, a client of a loopback address uses the key of the `tensorferry serve` on that
    port, or else ./key_file.json. `options` are gRPC channel arguments.
    """

    def __init__(
        self,
        address: str = "localhost:7070",
        *,
        timeout: float | None = 30,
        token: str | None = None,
        key_file: str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
    ) -> None:
        if address.startswith(("http://", "https://")):
            raise ValueError(
                f'expected a gRPC address like "localhost:7070", got {quoted(address)}'
            )
        self._address = address
        self._timeout = timeout
        self._auth = Auth(address, token, key_file)
        self._closed = False
        no_proxy = {"grpc.enable_http_proxy": 0} if is_loopback(address) else {}
        settings = _CHANNEL_OPTIONS | no_proxy | dict(options)
        self._channel = grpc.insecure_channel(address, list(settings.items()))
        self._predictions: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            f"{envelope.SERVICE}/Predictions"
        )

    def predict(
        self,
        model: str,
        value: Any = _UNSET,
        *,
        version: str | None = None,
        outputs: Iterable[str] | None = None,
        device: torch.device | str | None = None,
        timeout: float | None = _UNSET,
        fields: Mapping[str, bytes | str] | None = None,
    ) -> Any:
        """The model's answer to `value`.

        `outputs` names the parts to send back, as a dict, and `device` is where their tensors
        go. For a handler with an input format of its own, give `fields` in place of `value`.
        """
        version = str(version or "")
        if fields is None and value is not _UNSET:
            request = calls.request_of_value(model, version, value, calls.output_options(outputs))
        elif fields is not None and value is _UNSET and outputs is None:
            request = calls.request_of_fields(model, version, fields)
        else:
            raise TypeError("predict takes either a value (and outputs=), or fields=")
        target = None if device is None else calls.usable_device(device)
        seconds = self._timeout if timeout is _UNSET else timeout
        return calls.result_of(self._send(request, model, version, seconds), target)

    def signature(self, model: str, *, version: str | None = None) -> Signature:
        """The names, dtypes and shapes that the model takes and gives."""
        version = str(version or "")
        request = calls.request_of_value(model, version, None, {"ask": "signature"})
        answer = calls.result_of(self._send(request, model, version, self._timeout))
        return Signature.from_plain(answer)

    def wait_ready(
        self,
        model: str,
        timeout: float | None = 120,
        *,
        version: str | None = None,
        fields: Mapping[str, bytes | str] | None = None,
    ) -> None:
        """Block until the model's handler itself answers; TorchServe's Ping does not wait for it.

        Waits for a server that is starting, but not for a model or a key that it lacks. A handler
        that is no TensorHandler raises on our question, and so fails its whole batch: give it
        `fields` that it accepts.
        """
        version = str(version or "")
        if fields is None:
            request = calls.request_of_value(model, version, None, {"ask": "ready"})
        else:
            request = calls.request_of_fields(model, version, fields)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        obstacle = "no worker answered; if the model fails to load, the server's log says why"
        while (left := deadline - time.monotonic()) > 0:
            try:
                # One long call, as abandoned short ones would fill a loading model's queue.
                self._send(request, model, version, left)
            except Timeout:
                break
            except Error as error:
                cause = error.__context__
                if isinstance(cause, grpc.RpcError) and statuses.came_from_handler(cause):
                    return  # another kind of handler, alive enough to reject our question
                if self._closed or not isinstance(error, Unavailable):
                    raise
                obstacle = str(error)
                time.sleep(_RETRY_PAUSE_S)
            else:
                return
        raise Timeout(f"model {quoted(model)} was not ready within {timeout:g} s: {obstacle}")

    def close(self) -> None:
        """Close the connection. Calls in flight raise `Unavailable`."""
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._address!r})"

    def _warm_frontend(self, model: str, version: str) -> None:
        """Cold, the JVM takes several times as long over a call, above all a large one."""
        request = calls.request_of_value(model, version, bytes(2**19), {"ask": "ready"})
        for _ in range(_FRONTEND_WARMUP_CALLS):
            self._send(request, model, version, None)

    def _send(self, request: bytes, model: str, version: str, timeout: float | None) -> bytes:
        started = time.monotonic()
        left = timeout = None if timeout is None or timeout > _FOR_EVER_S else timeout
        while True:
            metadata = self._auth.metadata
            try:
                return self._predictions(request, timeout=left, metadata=metadata)
            except (grpc.RpcError, ValueError) as status:
                if self._closed:
                    raise Unavailable("the client has been closed") from None
                if isinstance(status, ValueError):
                    raise
                left = None if timeout is None else timeout - (time.monotonic() - started)
                if status.code() is grpc.StatusCode.PERMISSION_DENIED:
                    self._auth.refresh()
                    if self._auth.metadata != metadata:
                        continue
                late = left is not None and left < _DEADLINE_SLACK_S
                attempt = statuses.Attempt(
                    self._address, model, version, len(request), timeout, late, self._auth.advice()
                )
                raise statuses.explain(status, attempt) from None
