"""One try's RPCs to one replica: its key, its deadline, and what a failure means."""

import contextlib
import math
import os
import secrets
import time
from collections.abc import AsyncGenerator
from typing import NoReturn

import grpc

from tensorferry.client.grpc import envelope, statuses
from tensorferry.client.grpc.auth import Metadata
from tensorferry.client.grpc.channels import Transport
from tensorferry.client.replicas import Replica
from tensorferry.errors import Timeout, Unavailable, quoted
from tensorferry.protocol import clocks, notices

TIMING_TAG = secrets.token_hex(8)

_FOR_EVER_S = 10**8  # gRPC overflows on longer ones, and times out at once
_DEADLINE_SLACK_S = 0.005
_KEY_WRITE_S = 0.05  # TorchServe ends the old key first, and then writes the new one
_STAMP_PREFIX = envelope.field_prefix(clocks.STAMP_FIELD, clocks.STAMP.size)
_LATE = notices.notice(notices.LATE)

_clock_id = os.urandom(clocks.CLOCK_ID_BYTES)


class StartOver(Exception):
    """Nothing is wrong that another try would meet. Its argument is the error if there is none."""


class Call:
    """What all tries of one call have in common."""

    def __init__(
        self,
        model: str,
        version: str | None,
        timeout: float | None,
        timing: dict[str, float] | None = None,
    ) -> None:
        if not isinstance(model, str):
            raise TypeError(f"expected the model's name first, got {type(model).__name__}")
        if not isinstance(timeout, int | float | None):
            raise TypeError(f"expected timeout to be seconds or None, got {quoted(timeout)}")
        if not isinstance(timing, dict | None):
            raise TypeError(f"expected timing to be a dict to fill, got {quoted(timing)}")
        self.model, self.version = model, str(version or "")
        self.timeout = None if timeout is None or timeout > _FOR_EVER_S else timeout
        self.started = time.monotonic()
        self.deadline = math.inf if self.timeout is None else self.started + self.timeout
        self.timing = timing

    def left(self) -> float:
        return self.deadline - time.monotonic()


class Link:
    def __init__(self, transport: Transport, replica: Replica, call: Call) -> None:
        self._transport = transport
        self._replica = replica
        self.call = call

    def stamp(self) -> bytes:
        """The field that lets a worker skip this request once we have given up on it."""
        if self.call.timeout is None:
            return b""
        return _STAMP_PREFIX + clocks.STAMP.pack(_clock_id, time.monotonic(), self.call.deadline)

    async def send(self, request: bytes) -> memoryview:
        """Predictions."""
        metadata = await self._replica.auth.metadata()
        try:
            response = await self._transport.call(
                self._replica.target, request, timeout=self._timeout(), metadata=metadata
            )
        except (grpc.RpcError, ValueError) as status:
            await self._explain(status, metadata, len(request))
        return self._prediction_in(response)

    async def stream(
        self, request: bytes, *, paced: bool = False
    ) -> AsyncGenerator[memoryview, None]:
        """StreamPredictions. If `paced`, the call's timeout starts anew with each response."""
        metadata, which = await self._replica.auth.metadata(), "first"
        timeout, patience = (None, self._timeout) if paced else (self._timeout(), lambda: None)
        responses = self._transport.stream(
            self._replica.target, request, patience, timeout=timeout, metadata=metadata
        )
        try:
            async with contextlib.aclosing(responses):
                async for response in responses:
                    yield self._prediction_in(response)
                    if paced and self.call.timeout is not None:
                        self.call.deadline, which = time.monotonic() + self.call.timeout, "next"
        except TimeoutError:
            raise Timeout(
                f"model {quoted(self.call.model)} sent no {which} value within "
                f"{self.call.timeout:g} s; raise timeout="
            ) from None
        except (grpc.RpcError, ValueError) as status:
            await self._explain(status, metadata, len(request))

    def _timeout(self) -> float | None:
        return None if self.call.timeout is None else self.call.left()

    def _prediction_in(self, response: bytes) -> memoryview:
        prediction = envelope.prediction_in(response)
        if (timing := self.call.timing) is not None and len(prediction) >= clocks.TIMING.size:
            tag, *seconds = clocks.TIMING.unpack(prediction[-clocks.TIMING.size :])
            if tag == TIMING_TAG.encode():
                for stage, spent in zip(clocks.STAGES, seconds, strict=True):
                    timing[stage] = timing.get(stage, 0.0) + spent
                prediction = prediction[: -clocks.TIMING.size]
        if len(prediction) == len(_LATE) and prediction == _LATE:
            # We are still here, so our clock has jumped, as it does when a machine is suspended.
            global _clock_id
            _clock_id = os.urandom(clocks.CLOCK_ID_BYTES)
            raise StartOver(Timeout("the worker dropped the call, as its deadline had passed"))
        return prediction

    async def _explain(
        self, status: grpc.RpcError | ValueError, sent: Metadata, request_size: int
    ) -> NoReturn:
        if self._transport.closed:
            raise Unavailable("the client has been closed") from None
        if isinstance(status, ValueError):
            raise status
        auth, call = self._replica.auth, self.call
        has_new_key = status.code() is grpc.StatusCode.PERMISSION_DENIED and await self._rekey(sent)
        out_of_time = call.left() < _DEADLINE_SLACK_S
        circumstances = call.model, call.version, request_size, call.timeout, out_of_time
        attempt = statuses.Attempt(self._replica.address, *circumstances, auth.advice())
        error = statuses.explain(status, attempt)
        raise (StartOver(error) if has_new_key else error) from None

    async def _rekey(self, refused: Metadata) -> bool:
        auth = self._replica.auth
        auth.refresh()
        if auth.reads_file and await auth.metadata() == refused:
            await self._transport.sleep(_KEY_WRITE_S)
            auth.refresh()
        return await auth.metadata() != refused
