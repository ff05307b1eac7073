"""What a client has learned of one model on one replica, and how it sends the next request. No I/O.

There is no handshake. The first call is a plain `Predictions`, with options that any other handler
ignores, and its reply shows what the handler supports. A route remembers four things:

- Whether the handler is a TensorHandler, which any notice shows. StreamPredictions is used only
  then, because it kills the worker of any other handler. A model can be replaced, so after a few
  idle seconds the route checks again with a greeting (a small test request) before it streams.
- Whether the worker can use this client's shared memory, which a reply in a segment shows. A
  request goes in a segment only then, as another handler would take the reference for the request.
- The size of the reply to expect, for requests of about the same size.
- The lease that allows direct calls. `direct/holder.py` has its rules.

A `Trip` is one try of one call. A `Courier` asks `next_step`, does what that says, and reports to
`replied` or `failed` until one of them says that the trip is over. Threads share a route without a
lock, because stale state can only cost an extra round trip.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from tensorferry.client.direct.holder import LeaseHolder
from tensorferry.client.retries import Declined, ReplyLost, Unreachable, WorkerDied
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
from tensorferry.protocol.leases import Lease
from tensorferry.protocol.replies import Reply

FROM_OTHER_HANDLERS = (DecodeError, InferenceError, InvalidInput)
"""The errors that a call can raise when the handler is running but is not a TensorHandler."""

_SHARE_FROM_BYTES = 2**16
_LEAST_ROOM_BYTES = 2**12
_TRUST_S = 5
_SHARE_AGAIN_S = 60
_SHARE_DIRECT_FROM_BYTES = 2**19  # below this, a socket is as fast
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
    lease: Lease | None = None  # with one, the step goes straight to a worker
    asks_for_lease: bool = False


class Trip:
    """Without a `request_size`, the trip is only a greeting."""

    ticket: str | None = None
    held_by = ""  # the version that has the ticket's reply; the default may since have changed
    refusal: TooLarge | None = None  # the frontend refused the size; shared memory may avoid that
    has_greeted = was_declined = False
    steps = reply_size = 0

    def __init__(self, request_size: int | None = None, outputs: Sequence[str] = ()) -> None:
        self.only_greets = request_size is None
        self.request_size = request_size or 0
        self.size_key = self.request_size.bit_length(), *outputs


class Route:
    """`shared_memory` and `direct` are each never (False), if possible (None), or required."""

    def __init__(
        self, shared_memory: bool | None, direct: bool | None, holder: LeaseHolder
    ) -> None:
        self._shared_memory, self._direct, self.holder = shared_memory, direct, holder
        self._lost_a_worker = False  # which the frontend may not have noticed yet
        self.forget()

    def forget(self) -> None:
        """For when the server may have changed."""
        self.holder.forget()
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
        may_share, holder = self._may_share(now), self.holder
        if trip.only_greets:
            return _greeting(may_share)
        needs_memory = (self._shared_memory or trip.refusal) and not self._shares
        needs_lease = self._direct and not holder.is_confirmed and not trip.ticket
        is_unanswered = needs_lease and not holder.obstacle  # another call may have reset it
        if is_unanswered or ((needs_memory or needs_lease) and not trip.has_greeted):
            return _greeting(may_share)._replace(asks_for_lease=bool(needs_lease))
        if needs_lease:
            raise Unavailable(f"direct=True, but {holder.obstacle}")
        if trip.refusal and needs_memory:
            raise trip.refusal

        send = Send.REQUEST if trip.ticket is None else Send.TICKET
        sent = trip.request_size if send is Send.REQUEST else 0
        expected = trip.reply_size or self._reply_sizes.get(trip.size_key, 0)
        lease = None if trip.was_declined or trip.ticket else holder.live(now)
        if lease is None and self._lost_a_worker:  # a greeting may fail in place of the request
            return _greeting(may_share)
        asks = lease is None and not trip.ticket and holder.should_ask(now)
        large = _SHARE_DIRECT_FROM_BYTES if lease else _SHARE_FROM_BYTES
        if may_share and self._shares and sent >= large:
            # Leave room for any small reply, so that one outside the segment means another handler.
            room = max(expected, notices.LARGE_REPLY_BYTES)
            return Step(send, Way.SHARED_BOTH, room, lease, asks)
        if may_share and max(sent, expected) >= large:
            return Step(send, Way.SHARED_REPLY, max(expected, _LEAST_ROOM_BYTES), lease, asks)
        wants_chunks = trip.ticket or expected > notices.LARGE_REPLY_BYTES
        if wants_chunks and lease is None and self.has_tensor_handler:
            if self.may_stream(now) or trip.has_greeted:
                return Step(send, Way.CHUNKS, 0, None, asks)
            return _greeting(may_share)._replace(asks_for_lease=asks)
        return Step(send, Way.WHOLE, 0, lease, asks)

    def replied(self, trip: Trip, step: Step, reply: Reply, now: float) -> bool:
        """Returns whether the reply is the trip's answer."""
        if step.lease and reply.kind is None and not step.room:  # the usual case, kept short
            self._tensor_handler_at = now
            return reply.size == self._reply_sizes.get(trip.size_key) or self._follow(trip, reply)
        if step.way is Way.SHARED_BOTH and reply.kind is None and step.lease is None:
            self.forget()  # the handler was replaced, and took the reference for the request
            return False
        if reply.kind is not None or step.way is Way.CHUNKS or step.lease:
            self._tensor_handler_at = now
        said = reply.value if step.send is Send.GREETING else reply.notice
        said = said if isinstance(said, dict) else {}
        if reply.kind == notices.SHARED:
            self._shares = True
        elif step.room and reply.size <= step.room and reply.kind != notices.NOT_HERE:
            self.cannot_share(said.get("why") or said.get("no_shared_memory") or _UNUSED, now)
        if step.send is Send.GREETING:
            self._lost_a_worker = False
            self._tensor_handler_at, trip.has_greeted = (
                (now if "tensorferry" in said else None),
                True,
            )
            return trip.only_greets
        return self._follow(trip, reply)

    def failed(self, trip: Trip, step: Step, error: Error, now: float) -> bool:
        """Returns whether the trip is over, or raises the error if it ends the call."""
        if error.request_id:  # the handler reported it, so another way of sending would not help
            raise error
        if step.lease and isinstance(error, (WorkerDied, Unreachable)):
            self._lost_a_worker = True
        elif isinstance(error, WorkerDied) and step.send is Send.GREETING and self._lost_a_worker:
            return False
        if isinstance(error, Unreachable):
            self.holder.cannot_reach(error.workers, str(error), now)
            trip.has_greeted = False
            return False
        if isinstance(error, Declined):
            trip.was_declined = True
            return False
        if step.lease:
            raise error
        if isinstance(error, FROM_OTHER_HANDLERS) and step.send is Send.GREETING:
            self._tensor_handler_at, trip.has_greeted, self._lost_a_worker = None, True, False
            if step.asks_for_lease:
                self.holder.answered(None, now, now)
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
            # Expect the largest recent size, unless this reply is under half of that.
            known = self._reply_sizes.get(trip.size_key, 0)
            trip.reply_size = reply.size if reply.size < known // 2 else max(reply.size, known)
            self._reply_sizes[trip.size_key] = trip.reply_size
        if reply.kind == notices.HELD:
            trip.ticket = str(reply.notice.get("ticket"))
            trip.held_by = str(reply.notice.get("version", ""))
        elif not reply.has_value and reply.kind not in (notices.NOT_HERE, notices.UNREAD):
            raise DecodeError(f"the server sent an unknown notice: {quoted(reply.notice)}")
        return reply.has_value


def _greeting(offers_memory: bool) -> Step:
    if offers_memory:
        return Step(Send.GREETING, Way.SHARED_REPLY, _LEAST_ROOM_BYTES)
    return Step(Send.GREETING, Way.WHOLE)
