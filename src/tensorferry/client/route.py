"""What a client believes of one model on one replica, and which way it takes next. No I/O.

There is no handshake. The first call is a plain `Predictions`, with options that any other handler
ignores, and its reply shows what the handler supports. A route keeps three beliefs:

    The handler is ours   Shown by any notice. Only then is StreamPredictions safe, as it costs
                          any other handler its worker. A model can be replaced, so after a few
                          seconds of silence the route greets the handler before it streams.
    It shares our memory  Shown by a reply that arrives in a segment. Only then does a request go
                          by reference, which another handler would take for the request itself.
    How large a reply is  Remembered for requests of about the same size.

A `Trip` is one try of one call. Its driver asks `next_step`, does what that says, and reports to
`replied` or `failed` until one of them says that the trip is over. Threads share a route without a
lock, as a stale belief costs a round trip and never an answer.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from tensorferry.client.retries import Retryable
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

FROM_OTHER_HANDLERS = (DecodeError, InferenceError, InvalidInput)
"""What a live handler that is no TensorHandler makes of our messages."""

_SHARE_FROM_BYTES = 2**16
_LEAST_ROOM_BYTES = 2**12
_TRUST_S = 5
_SHARE_AGAIN_S = 60
_FETCH_TRIES = 16  # TorchServe picks the worker, so finding the one with our reply takes luck
_MAX_STEPS = 4 * _FETCH_TRIES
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
    refusal: TooLarge | None = None  # the frontend's, which shared memory may get around
    has_greeted = False
    steps = misses = reply_size = 0

    def __init__(self, request_size: int | None = None, outputs: Sequence[str] = ()) -> None:
        self.only_greets = request_size is None
        self.request_size = request_size or 0
        self.likeness = self.request_size.bit_length(), *outputs


class Route:
    def __init__(self, shared_memory: bool | None) -> None:
        self._shared_memory = shared_memory  # never (False), if possible (None), or fail (True)
        self.forget()

    def forget(self) -> None:
        """For when the server may have changed."""
        self._ours_at: float | None = None
        self._shares = False
        self._share_again_at = 0.0
        self._reply_sizes: dict[object, int] = {}

    def may_stream(self, now: float) -> bool:
        return self._ours_at is not None and now - self._ours_at < _TRUST_S

    def next_step(self, trip: Trip, now: float) -> Step:
        trip.steps += 1
        if trip.steps > _MAX_STEPS:
            raise Retryable("the model's workers keep losing this large reply")
        may_share = self._may_share(now)
        needs_memory = (self._shared_memory or trip.refusal) and not self._shares
        if trip.only_greets or (needs_memory and not trip.has_greeted):
            return _greeting(may_share)
        if trip.refusal and needs_memory:
            raise trip.refusal

        send = Send.REQUEST if trip.ticket is None else Send.TICKET
        sent = trip.request_size if send is Send.REQUEST else 0
        expected = trip.reply_size or self._reply_sizes.get(trip.likeness, 0)
        if may_share and self._shares and sent >= _SHARE_FROM_BYTES:
            # With room for any reply that could come whole, one that does is another handler's.
            return Step(send, Way.SHARED_BOTH, max(expected, notices.LARGE_REPLY_BYTES))
        if may_share and max(sent, expected) >= _SHARE_FROM_BYTES:
            return Step(send, Way.SHARED_REPLY, max(expected, _LEAST_ROOM_BYTES))
        if self._ours_at is not None and (trip.ticket or expected > notices.LARGE_REPLY_BYTES):
            if self.may_stream(now) or trip.has_greeted:
                return Step(send, Way.CHUNKS)
            return _greeting(may_share)
        return Step(send, Way.WHOLE)

    def replied(self, trip: Trip, step: Step, reply: Reply, now: float) -> bool:
        """Returns whether the reply is the trip's answer."""
        if step.way is Way.SHARED_BOTH and reply.kind is None:
            self.forget()  # another handler has taken over, and answered our reference
            return False
        if reply.kind is not None or step.way is Way.CHUNKS:
            self._ours_at = now
        said = reply.value if step.send is Send.GREETING else reply.notice
        said = said if isinstance(said, dict) else {}
        if reply.kind == notices.SHARED:
            self._shares = True
        elif step.room and reply.size <= step.room and reply.kind != notices.NOT_HERE:
            self.cannot_share(said.get("why") or said.get("no_shared_memory") or _UNUSED, now)
        if step.send is Send.GREETING:
            self._ours_at, trip.has_greeted = (now if "tensorferry" in said else None), True
            return trip.only_greets
        return self._follow(trip, reply)

    def failed(self, trip: Trip, step: Step, error: Error, now: float) -> bool:
        """Returns whether the trip is over, or raises the error if it ends the call."""
        if error.request_id:  # our handler's own word
            raise error
        if isinstance(error, FROM_OTHER_HANDLERS) and step.send is Send.GREETING:
            self._ours_at, trip.has_greeted = None, True
            if not trip.only_greets:
                self.cannot_share(_UNUSED, now)
            return trip.only_greets
        if isinstance(error, FROM_OTHER_HANDLERS) and step.way is Way.SHARED_BOTH:
            self.forget()
            return False
        could_share = self._may_share(now) and not self._shares and not trip.refusal
        if isinstance(error, TooLarge) and step.send is Send.REQUEST and could_share:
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
            # Sizes that waver are met with the largest of them.
            known = self._reply_sizes.get(trip.likeness, 0)
            trip.reply_size = reply.size if reply.size < known // 2 else max(reply.size, known)
            self._reply_sizes[trip.likeness] = trip.reply_size
        if reply.kind == notices.HELD:
            trip.ticket, trip.misses = reply.notice.get("ticket"), 0
        elif reply.kind == notices.NOT_HERE:
            trip.misses += 1
            trip.ticket = trip.ticket if trip.misses < _FETCH_TRIES else None
        elif not reply.has_value and reply.kind != notices.UNREAD:
            raise DecodeError(f"the server sent an unknown notice: {quoted(reply.notice)}")
        return reply.has_value


def _greeting(offers_memory: bool) -> Step:
    if offers_memory:
        return Step(Send.GREETING, Way.SHARED_REPLY, _LEAST_ROOM_BYTES)
    return Step(Send.GREETING, Way.WHOLE)
