"""What a client has learned of one model on one replica, and how it uses gRPC next. No I/O.

There is no handshake. The first call is a plain `Predictions`, with options that any other handler
ignores, and its reply shows what the handler supports. A route remembers three things:

- Whether the handler is a TensorHandler, which any notice shows. StreamPredictions is used only
  then, because it kills the worker of any other handler. A model can be replaced, so after a few
  idle seconds the route checks again with a greeting (a small test request) before it streams.
- Whether the worker can use this client's shared memory, which a reply in a segment shows. A
  request goes in a segment only then, as another handler would take the reference for the request.
- The size of the reply to expect, for requests of about the same size.

A `Trip` is one try of one call. A `Courier` asks `next_step`, does what that says, and reports to
`replied` or `failed` until one of them says that the trip is over. Threads share a route without a
lock, because stale state can only cost an extra round trip.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from tensorferry.client.retries import ReplyLost
from tensorferry.errors import (
    DecodeError,
    Error,
    InferenceError,
    InvalidInput,
    TooLarge,
    Unavailable,
    quoted,
)
from tensorferry.protocol import notices
from tensorferry.protocol.replies import Reply
from tensorferry.protocol.segments import SHARE_FROM_BYTES

FROM_OTHER_HANDLERS = (DecodeError, InferenceError, InvalidInput)
"""The errors that a call can raise when the handler is running but is not a TensorHandler."""

_LEAST_ROOM_BYTES = 2**12
_TRUST_S = 5
_SHARE_AGAIN_S = 60
_MAX_STEPS = 64  # a fetch may reach another replica, or in a 0.1 archive, another worker
_UNUSED = "the handler did not use the memory that it was offered"


class Send(enum.Enum):
    REQUEST = enum.auto()
    GREETING = enum.auto()  # asks whether the handler is ready
    TICKET = enum.auto()  # asks for a reply that the worker has kept


class Way(enum.Enum):
    WHOLE = enum.auto()
    CHUNKS = enum.auto()  # the reply comes over StreamPredictions
    SHARED_REPLY = enum.auto()
    SHARED_BOTH = enum.auto()


class Step(NamedTuple):
    send: Send
    way: Way
    room: int = 0  # bytes of shared memory for the reply


class Trip:
    """Without a `request_size`, the trip is only a greeting."""

    ticket: str | None = None
    held_by = ""  # the version that has the ticket's reply; the default may since have changed
    refusal: TooLarge | None = None  # the frontend refused the size; shared memory may avoid that
    has_greeted = False
    steps = reply_size = 0

    def __init__(self, request_size: int | None = None, outputs: Sequence[str] = ()) -> None:
        self.only_greets = request_size is None
        self.request_size = request_size or 0
        self.size_key = self.request_size.bit_length(), *outputs


class Route:
    """`shared_memory` is never (False), if possible (None), or required."""

    def __init__(self, shared_memory: bool | None) -> None:
        self._shared_memory = shared_memory
        self.forget()

    def forget(self) -> None:
        """For when the server may have changed."""
        self._tensor_handler_at: float | None = None
        self._shares = False
        self._share_again_at = 0.0
        self._reply_sizes: dict[object, int] = {}

    @property
    def has_tensor_handler(self) -> bool:
        return self._tensor_handler_at is not None

    def may_stream(self, now: float) -> bool:
        return self._tensor_handler_at is not None and now - self._tensor_handler_at < _TRUST_S

    def next_step(self, trip: Trip, now: float) -> Step:
        trip.steps += 1
        if trip.steps > _MAX_STEPS:
            raise ReplyLost("the model ran, but its large reply was lost before it was fetched")
        may_share = self._may_share(now)
        needs_memory = (self._shared_memory or trip.refusal) and not self._shares
        if trip.only_greets or (needs_memory and not trip.has_greeted):
            return _greeting(may_share)
        if trip.refusal and needs_memory:
            raise trip.refusal

        send = Send.REQUEST if trip.ticket is None else Send.TICKET
        sent = trip.request_size if send is Send.REQUEST else 0
        expected = trip.reply_size or self._reply_sizes.get(trip.size_key, 0)
        if may_share and self._shares and sent >= SHARE_FROM_BYTES:
            # Leave room for any small reply, so that one outside the segment means another handler.
            return Step(send, Way.SHARED_BOTH, max(expected, notices.LARGE_REPLY_BYTES))
        if may_share and max(sent, expected) >= SHARE_FROM_BYTES:
            return Step(send, Way.SHARED_REPLY, max(expected, _LEAST_ROOM_BYTES))
        wants_chunks = trip.ticket or expected > notices.LARGE_REPLY_BYTES
        if wants_chunks and self.has_tensor_handler:
            if self.may_stream(now) or trip.has_greeted:
                return Step(send, Way.CHUNKS)
            return _greeting(may_share)
        return Step(send, Way.WHOLE)

    def replied(self, trip: Trip, step: Step, reply: Reply, now: float) -> bool:
        """Returns whether the reply is the trip's answer."""
        if step.way is Way.SHARED_BOTH and reply.kind is None and reply.size <= step.room:
            self.forget()  # the handler was replaced, and took the reference for the request
            return False
        if reply.kind is not None or step.way is Way.CHUNKS:
            self._tensor_handler_at = now
        said = reply.value if step.send is Send.GREETING else reply.notice
        said = said if isinstance(said, dict) else {}
        if reply.kind == notices.SHARED:
            self._shares = True
        elif step.room and reply.size <= step.room and reply.kind != notices.NOT_HERE:
            self.cannot_share(said.get("why") or said.get("no_shared_memory") or _UNUSED, now)
        if step.send is Send.GREETING:
            self._tensor_handler_at = now if "tensorferry" in said else None
            trip.has_greeted = True
            return trip.only_greets
        return self._follow(trip, reply)

    def failed(self, trip: Trip, step: Step, error: Error, now: float) -> bool:
        """Returns whether the trip is over, or raises the error if it ends the call."""
        if error.request_id:  # the handler reported it, so another way of sending would not help
            raise error
        if isinstance(error, FROM_OTHER_HANDLERS) and step.send is Send.GREETING:
            self._tensor_handler_at = None
            trip.has_greeted = True
            if not trip.only_greets:
                self.cannot_share(_UNUSED, now)
            return trip.only_greets
        if isinstance(error, FROM_OTHER_HANDLERS) and step.way is Way.SHARED_BOTH:
            self.forget()
            return False
        could_share = self._may_share(now) and not self._shares and not trip.refusal
        if isinstance(error, TooLarge) and hasattr(error, "is_refusal") and could_share:
            trip.refusal, trip.has_greeted = error, False
            return False
        raise error

    def cannot_share(self, why: str, now: float) -> None:
        self._shares = False
        if self._shared_memory:
            raise Unavailable(f"shared_memory=True, but {why}")
        self._share_again_at = now + _SHARE_AGAIN_S

    def _may_share(self, now: float) -> bool:
        return self._shared_memory is not False and now >= self._share_again_at

    def _follow(self, trip: Trip, reply: Reply) -> bool:
        if reply.has_value or reply.kind == notices.HELD:
            trip.reply_size = expected_size(self._reply_sizes.get(trip.size_key, 0), reply.size)
            self._reply_sizes[trip.size_key] = trip.reply_size
        if reply.kind == notices.HELD:
            trip.ticket = str(reply.notice.get("ticket"))
            trip.held_by = str(reply.notice.get("version", ""))
        elif not reply.has_value and reply.kind not in (notices.NOT_HERE, notices.UNREAD):
            raise DecodeError(f"the server sent an unknown notice: {quoted(reply.notice)}")
        return reply.has_value


def expected_size(expected: int, latest: int) -> int:
    """The largest recent size of a reply, unless the latest is under half of that."""
    return latest if latest < expected // 2 else max(latest, expected)


def _greeting(offers_memory: bool) -> Step:
    if offers_memory:
        return Step(Send.GREETING, Way.SHARED_REPLY, _LEAST_ROOM_BYTES)
    return Step(Send.GREETING, Way.WHOLE)
