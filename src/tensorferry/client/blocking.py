"""The blocking client."""

import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import grpc
import torch

from tensorferry.client import calls, envelope, statuses
from tensorferry.client.auth import Auth, is_loopback
from tensorferry.client.pool import Pool
from tensorferry.client.route import NotShared, Route, Rpc, Steps
from tensorferry.errors import (
    DecodeError,
    Error,
    InferenceError,
    InvalidInput,
    Timeout,
    Unavailable,
    quoted,
)
from tensorferry.wire.encoder import Message
from tensorferry.wire.signature import Signature
from tensorferry.wire.structure import map_tensors

_UNSET: Any = object()
_RETRY_PAUSE_S = 0.05
_DEADLINE_SLACK_S = 0.005
_ENVELOPE_BYTES = 6
_FOR_EVER_S = 10**8  # gRPC overflows on longer ones, and times out at once
_FRONTEND_WARMUP_CALLS = 300

_CHANNEL_OPTIONS = {
    "grpc.max_send_message_length": -1,
    "SingleThreadedUnaryStream": 1,  # or each chunk is handed from one thread to another
    # gRPC's own backoff grows to two minutes, long after a server has come back.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
}


class _KeyChanged(Exception):
    """The server refused our key, and the key file has a new one."""


class Client:
    """Calls models on a TorchServe over gRPC. One client can serve many threads.

    `timeout` is in seconds, for each call; None waits for ever. With neither `token` nor
    `key_file`, a client of a loopback address uses the key of the `tensorferry serve` on that
    port, or else ./key_file.json.

    Large tensors go through `shared_memory` when they can (None), never (False), or else the call
    fails (True). `max_reply_bytes` bounds what a reply can make this process allocate. `options`
    are gRPC channel arguments.
    """

    def __init__(
        self,
        address: str = "localhost:7070",
        *,
        timeout: float | None = 30,
        token: str | None = None,
        key_file: str | os.PathLike[str] | None = None,
        shared_memory: bool | None = None,
        max_reply_bytes: int = 2**30,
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
        self._pool = Pool()
        self._route = functools.lru_cache(maxsize=1024)(
            functools.partial(
                Route, pool=self._pool, shared_memory=shared_memory, limit=max_reply_bytes
            )
        )
        no_proxy = {"grpc.enable_http_proxy": 0} if is_loopback(address) else {}
        receive = {
            "grpc.max_receive_message_length": min(max_reply_bytes + _ENVELOPE_BYTES, 2**31 - 1)
        }
        settings = _CHANNEL_OPTIONS | receive | no_proxy | dict(options)
        self._channel = grpc.insecure_channel(address, list(settings.items()))
        self._predictions: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            f"{envelope.SERVICE}/Predictions"
        )
        self._stream: grpc.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(
            f"{envelope.SERVICE}/StreamPredictions"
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
        route = self._route(model, str(version or ""))
        if fields is None and value is not _UNSET:
            steps = functools.partial(route.call, value, calls.output_options(outputs))
        elif fields is not None and value is _UNSET and outputs is None:
            steps = functools.partial(route.send_fields, fields)
        else:
            raise TypeError("predict takes either a value (and outputs=), or fields=")
        target = None if device is None else calls.usable_device(device)
        result = self._drive(steps, route, self._timeout if timeout is _UNSET else timeout)
        return result if target is None else map_tensors(result, lambda tensor: tensor.to(target))

    def signature(self, model: str, *, version: str | None = None) -> Signature:
        """The names, dtypes and shapes that the model takes and gives."""
        route = self._route(model, str(version or ""))
        answer = self._drive(lambda: route.call(None, {"ask": "signature"}), route, self._timeout)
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
        route = self._route(model, str(version or ""))
        ask = route.greet if fields is None else functools.partial(route.send_fields, fields)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        obstacle = "no worker answered; if the model fails to load, the server's log says why"
        while (left := deadline - time.monotonic()) > 0:
            try:
                # One long call, as abandoned short ones would fill a loading model's queue.
                self._drive(ask, route, left)
            except Timeout:
                break
            except Error as error:
                if isinstance(error, DecodeError | InferenceError | InvalidInput):
                    return  # another kind of handler, but one that is alive
                if (
                    self._closed
                    or not isinstance(error, Unavailable)
                    or isinstance(error, NotShared)
                ):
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
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._address!r})"

    def _warm_frontend(self, model: str, version: str) -> None:
        """Cold, the JVM takes several times as long over a call, above all a large one."""
        route = self._route(model, version)
        for count in range(_FRONTEND_WARMUP_CALLS):
            message = Message(bytes(2**19 if count % 10 == 0 else 0), {"ask": "ready"})
            self._perform(Rpc(calls.request_of_message(model, version, message)), route, None, None)

    def _drive(self, conversation: Callable[[], Steps], route: Route, timeout: float | None) -> Any:
        """Make the RPCs that the route asks for, all within one timeout."""
        timeout = None if timeout is None or timeout > _FOR_EVER_S else timeout
        deadline = None if timeout is None else time.monotonic() + timeout
        steps = conversation()
        try:
            rpc = next(steps)
            while True:
                try:
                    response = self._perform(rpc, route, timeout, deadline)
                except _KeyChanged:
                    # Perhaps a new server: what the route knew is void, so it starts over.
                    steps = conversation()
                    rpc = next(steps)
                except Error as error:
                    rpc = steps.throw(error)
                else:
                    rpc = steps.send(response)
        except StopIteration as done:
            return done.value

    def _perform(
        self, rpc: Rpc, route: Route, timeout: float | None, deadline: float | None
    ) -> bytes:
        metadata = self._auth.metadata
        left = None if deadline is None else deadline - time.monotonic()
        try:
            if rpc.stream is None:
                return self._predictions(rpc.request, timeout=left, metadata=metadata)
            responses = self._stream(rpc.request, timeout=left, metadata=metadata)
            try:
                for response in responses:
                    rpc.stream.feed(response)
            finally:
                responses.cancel()
            return b""
        except (grpc.RpcError, ValueError) as status:
            if self._closed:
                raise Unavailable("the client has been closed") from None
            if isinstance(status, ValueError):
                raise
            if status.code() in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE):
                route.forget()
                self._auth.refresh()
                refused = status.code() is grpc.StatusCode.PERMISSION_DENIED
                if refused and self._auth.metadata != metadata:
                    raise _KeyChanged from None
            late = deadline is not None and deadline - time.monotonic() < _DEADLINE_SLACK_S
            attempt = statuses.Attempt(
                self._address,
                route.model,
                route.version,
                len(rpc.request),
                timeout,
                late,
                self._auth.advice(),
            )
            raise statuses.explain(status, attempt) from None
