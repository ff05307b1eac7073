"""What a client has learned of one model on one server, and how it uses gRPC next. No I/O.

There is no handshake. The first call is a plain `Predictions`, with options that any other handler
ignores, and its reply shows what the handler supports. A route remembers three things:

- Whether the handler is a TensorHandler, which any notice shows. StreamPredictions is used only
  then, because it kills the worker of any other handler. A model can be replaced, so after a few
  idle seconds the route checks again with a greeting (a small test request) before it streams.
- Whether the worker can use this client's shared memory, which a reply in a segment shows. A
  request goes in a segment only then, as another handler would take the reference for the request.
- The size of the reply to expect, for requests of about the same size.

A `Trip` is one try of one call, and `TRANSITIONS` has every change of its state. The transport asks
`next_step`, does what that says, and reports to `replied` or `failed` until the trip is done.
Threads share a route without a lock, because stale state can only cost an extra round trip.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from tensorferry.client.memory import cannot_share, expected_size
from tensorferry.client.retries import ReplyLost
from tensorferry.client.transport import FROM_OTHER_HANDLERS
from tensorferry.errors import DecodeError, Error, TooLarge, quoted
from tensorferry.protocol import notices
from tensorferry.protocol.replies import Reply
from tensorferry.protocol.segments import SHARE_FROM_BYTES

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


class State(enum.Enum):
    """What a trip sends next."""

    NEW = enum.auto()  # the request, unless the route needs a greeting first
    GREETING = enum.auto()
    GREETED = enum.auto()  # the request
    REFUSED = enum.auto()  # a greeting, to learn whether shared memory can carry the request
    RESENDING = enum.auto()  # the request, which only shared memory can carry
    FETCHING = enum.auto()  # the ticket. The model has run, so no row leads back to the request
    CHECKING = enum.auto()  # a greeting, and nothing else
    DONE = enum.auto()


class Event(enum.Enum):
    IN_DOUBT = enum.auto()  # the best way needs something that the route does not know
    ANSWERED = enum.auto()
    HELD = enum.auto()  # the worker keeps the reply under a ticket
    MISSED = enum.auto()  # the handler did not find the request's segment, or the ticket's reply
    TOO_LARGE = enum.auto()  # the frontend refused the request's size


TRANSITIONS = {
    State.NEW: {
        Event.IN_DOUBT: State.GREETING,
        Event.ANSWERED: State.DONE,
        Event.HELD: State.FETCHING,
        Event.MISSED: State.NEW,
        Event.TOO_LARGE: State.REFUSED,
    },
    State.GREETING: {Event.ANSWERED: State.GREETED},
    State.GREETED: {
        Event.ANSWERED: State.DONE,
        Event.HELD: State.FETCHING,
        Event.MISSED: State.GREETED,
        Event.TOO_LARGE: State.REFUSED,
    },
    State.REFUSED: {Event.ANSWERED: State.RESENDING},
    State.RESENDING: {
        Event.ANSWERED: State.DONE,
        Event.HELD: State.FETCHING,
        Event.MISSED: State.RESENDING,
    },
    State.FETCHING: {
        Event.ANSWERED: State.DONE,
        Event.HELD: State.FETCHING,
        Event.MISSED: State.FETCHING,
    },
    State.CHECKING: {Event.ANSWERED: State.DONE},
}
_GREETS = State.GREETING, State.REFUSED, State.CHECKING


class Trip:
    """Without a `request_size`, the trip is only a greeting."""

    ticket = ""
    held_by = ""  # the version that has the ticket's reply; the default may since have changed
    refusal: TooLarge  # from the state REFUSED on
    steps = 0
    reply_size = 0

    def __init__(self, request_size: int | None = None, outputs: Sequence[str] = ()) -> None:
        self.state = State.CHECKING if request_size is None else State.NEW
        self.request_size = request_size or 0
        self.size_key = self.request_size.bit_length(), *outputs

    def allows(self, event: Event) -> bool:
        return event in TRANSITIONS[self.state]

    def advance(self, event: Event) -> bool:
        """Returns whether the trip is done."""
        self.state = TRANSITIONS[self.state][event]
        return self.state is State.DONE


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
        if trip.state is State.RESENDING and not self._shares:
            raise trip.refusal
        if trip.state not in _GREETS:
            step = self._best_step(trip, now)
            if not (trip.allows(Event.IN_DOUBT) and self._is_in_doubt(step, now)):
                return step
            trip.advance(Event.IN_DOUBT)
        if self._may_share(now):
            return Step(Send.GREETING, Way.SHARED_REPLY, _LEAST_ROOM_BYTES)
        return Step(Send.GREETING, Way.WHOLE)

    def replied(self, trip: Trip, step: Step, reply: Reply, now: float) -> bool:
        """Returns whether the reply is the trip's answer."""
        if step.way is Way.SHARED_BOTH and reply.kind is None and reply.size <= step.room:
            self.forget()  # the handler was replaced, and took the reference for the request
            return trip.advance(Event.MISSED)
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
            return trip.advance(Event.ANSWERED)
        if reply.kind in (notices.NOT_HERE, notices.UNREAD):
            return trip.advance(Event.MISSED)
        if not reply.has_value and reply.kind != notices.HELD:
            raise DecodeError(f"the server sent an unknown notice: {quoted(reply.notice)}")
        trip.reply_size = expected_size(self._reply_sizes.get(trip.size_key, 0), reply.size)
        self._reply_sizes[trip.size_key] = trip.reply_size
        if reply.has_value:
            return trip.advance(Event.ANSWERED)
        trip.ticket = str(reply.notice.get("ticket"))
        trip.held_by = str(reply.notice.get("version", ""))
        return trip.advance(Event.HELD)

    def failed(self, trip: Trip, step: Step, error: Error, now: float) -> bool:
        """Returns whether the trip is done, or raises the error if it ends the call."""
        if error.request_id:  # the handler reported it, so another way of sending would not help
            raise error
        if isinstance(error, FROM_OTHER_HANDLERS) and step.send is Send.GREETING:
            self._tensor_handler_at = None
            if trip.state is not State.CHECKING:
                self.cannot_share(_UNUSED, now)
            return trip.advance(Event.ANSWERED)
        if isinstance(error, FROM_OTHER_HANDLERS) and step.way is Way.SHARED_BOTH:
            self.forget()
            return trip.advance(Event.MISSED)
        could_share = self._may_share(now) and not self._shares and trip.allows(Event.TOO_LARGE)
        if isinstance(error, TooLarge) and hasattr(error, "is_refusal") and could_share:
            trip.refusal = error
            return trip.advance(Event.TOO_LARGE)
        raise error

    def cannot_share(self, why: str, now: float) -> None:
        self._shares = False
        if self._shared_memory:
            raise cannot_share(why) from None
        self._share_again_at = now + _SHARE_AGAIN_S

    def _may_share(self, now: float) -> bool:
        return self._shared_memory is not False and now >= self._share_again_at

    def _best_step(self, trip: Trip, now: float) -> Step:
        send = Send.TICKET if trip.state is State.FETCHING else Send.REQUEST
        sent = trip.request_size if send is Send.REQUEST else 0
        expected = trip.reply_size or self._reply_sizes.get(trip.size_key, 0)
        may_share = self._may_share(now)
        if may_share and self._shares and sent >= SHARE_FROM_BYTES:
            # Leave room for any small reply, so that one outside the segment means another handler.
            return Step(send, Way.SHARED_BOTH, max(expected, notices.LARGE_REPLY_BYTES))
        if may_share and max(sent, expected) >= SHARE_FROM_BYTES:
            return Step(send, Way.SHARED_REPLY, max(expected, _LEAST_ROOM_BYTES))
        wants_chunks = send is Send.TICKET or expected > notices.LARGE_REPLY_BYTES
        return Step(send, Way.CHUNKS if wants_chunks and self.has_tensor_handler else Way.WHOLE)

    def _is_in_doubt(self, step: Step, now: float) -> bool:
        if self._shared_memory and not self._shares:
            return True
        return step.way is Way.CHUNKS and not self.may_stream(now)
