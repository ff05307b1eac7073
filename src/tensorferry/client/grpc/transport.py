"""RPCs to one replica: its key, the call's deadline, and what a failure means."""

from __future__ import annotations

import os
import time
from collections.abc import AsyncGenerator, Mapping
from typing import TYPE_CHECKING, NoReturn

import grpc

from tensorferry.client.call import Call
from tensorferry.client.grpc import envelope, statuses
from tensorferry.client.grpc.auth import Auth, Metadata
from tensorferry.client.grpc.channels import Channels, Target
from tensorferry.client.retries import RetryNow
from tensorferry.errors import Timeout, TooLarge, Unavailable, quoted
from tensorferry.protocol import clocks, notices

if TYPE_CHECKING:
    from tensorferry.wire.encoder import Message

_MAX_REQUEST_BYTES = 2**31 - 2**16  # protobuf's own limit, less room for the envelope
_KEY_WRITE_S = 0.05  # TorchServe ends the old key first, and then writes the new one
_STAMP_PREFIX = envelope.field_prefix(clocks.STAMP_FIELD, clocks.STAMP.size)
_LATE = notices.notice(notices.LATE)

_clock_id = os.urandom(clocks.CLOCK_ID_BYTES)


def check_request_size(size: int) -> None:
    if size > _MAX_REQUEST_BYTES:
        raise TooLarge(f"the request takes {size:,} bytes, and gRPC carries under 2 GiB; split it")


class GrpcTransport:
    def __init__(self, channels: Channels, address: str, target: Target, auth: Auth) -> None:
        self._channels = channels
        self.address = address
        self.target = target
        self._auth = auth

    async def send(self, call: Call, message: Message) -> memoryview:
        """Predictions."""
        return await self._predictions(call, _request(call, message))

    async def send_fields(self, call: Call, fields: Mapping[str, bytes]) -> memoryview:
        """Predictions, with any inputs."""
        check_request_size(sum(map(len, fields.values())))
        request = envelope.request_of_fields(call.model, call.version, fields)
        return await self._predictions(call, request)

    async def stream(
        self, call: Call, message: Message, *, paced: bool = False
    ) -> AsyncGenerator[memoryview, None]:
        """StreamPredictions. If `paced`, the call's timeout starts anew with each response."""
        request, metadata, which = _request(call, message), await self._auth.metadata(), "first"
        responses = self._channels.stream(
            self.target,
            request,
            lambda: _seconds_left(call) if paced else None,
            timeout=None if paced else _seconds_left(call),
            metadata=metadata,
        )
        try:
            async for response in responses:
                yield _prediction_in(call, response)
                if paced:
                    call.restart_clock()
                    which = "next"
        except TimeoutError:
            raise Timeout(
                f"model {quoted(call.model)} sent no {which} value within {call.timeout:g} s; "
                "raise timeout="
            ) from None
        except (grpc.RpcError, ValueError) as status:
            await self._explain(call, status, metadata, len(request))
        finally:
            await responses.aclose()

    async def _predictions(self, call: Call, request: bytes) -> memoryview:
        metadata = await self._auth.metadata()
        try:
            response = await self._channels.call(
                self.target, request, timeout=_seconds_left(call), metadata=metadata
            )
        except (grpc.RpcError, ValueError) as status:
            await self._explain(call, status, metadata, len(request))
        return _prediction_in(call, response)

    async def _explain(
        self, call: Call, status: grpc.RpcError | ValueError, sent: Metadata, request_size: int
    ) -> NoReturn:
        if self._channels.closed:
            raise Unavailable("the client has been closed") from None
        if isinstance(status, ValueError):
            raise status
        has_new_key = status.code() is grpc.StatusCode.PERMISSION_DENIED and await self._rekey(sent)
        error = statuses.explain(status, call, self.address, request_size, self._auth.advice())
        raise (RetryNow(error) if has_new_key else error) from None

    async def _rekey(self, refused: Metadata) -> bool:
        self._auth.refresh()
        if self._auth.reads_file and await self._auth.metadata() == refused:
            await self._channels.runtime.sleep(_KEY_WRITE_S)
            self._auth.refresh()
        return await self._auth.metadata() != refused


def _request(call: Call, message: Message) -> bytes:
    check_request_size(message.size)
    prefix = envelope.request_prefix(call.model, call.version, message.size)
    if call.timeout is not None:  # lets a worker skip this request once we have given up on it
        now = time.monotonic()
        prefix = _STAMP_PREFIX + clocks.STAMP.pack(_clock_id, now, now + call.left()) + prefix
    return message.to_bytes(prefix)


def _seconds_left(call: Call) -> float | None:
    return None if call.timeout is None else call.left()


def _prediction_in(call: Call, response: bytes) -> memoryview:
    prediction = call.without_timing(envelope.prediction_in(response))
    if len(prediction) == len(_LATE) and prediction == _LATE:
        # We are still here, so our clock has jumped, as it does when a machine is suspended.
        global _clock_id
        _clock_id = os.urandom(clocks.CLOCK_ID_BYTES)
        raise RetryNow(Timeout("the worker dropped the call, as its deadline had passed"))
    return prediction
