"""One call in the front, from its place in a queue until its caller has taken every response."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tensorferry.engines.native.reporting import reports
from tensorferry.engines.native.reporting.metrics import Tally, Times
from tensorferry.engines.native.reporting.records import ABANDONED, Record
from tensorferry.front.transfers import Transfer, Transfers
from tensorferry.protocol import calls, link
from tensorferry.protocol.calls import Failure, Model, Response
from tensorferry.protocol.failures import code_for
from tensorferry.protocol.ids import Origin
from tensorferry.protocol.pool import Pool
from tensorferry.protocol.segments import SHARE_FROM_BYTES, Segment
from tensorferry.wire.memory import aligned_empty

_pool = Pool(lazy=True)  # so that a size which a caller only claims takes no memory


class Body:
    """Memory for a request. A large one is in shared memory, where the worker reads it in place."""

    segment: Segment | None = None

    def __init__(self, size: int) -> None:
        if size < SHARE_FROM_BYTES:
            self.view = memoryview(bytearray(size))
            return
        try:
            self.segment = _pool.take(size)
            self.view = self.segment.data[:size]
        except OSError:  # it then crosses the worker's socket
            self.view = aligned_empty(size).data

    def for_worker(self, shares: bool) -> memoryview | link.Place:
        return (*self.segment.reference, len(self.view)) if self.segment and shares else self.view

    def release(self) -> None:
        """Let another request have the memory. Without this call, it is freed."""
        if self.segment:
            _pool.give_back(self.segment)
            self.segment = None


class Holder(Protocol):
    """The queue or the worker that has a job."""

    def tell(self, job: Job, state: int) -> None:
        """The caller's state has changed, to one of those in `link`."""


class Job:
    """A protocol gives `wake`, which is called for each new response, and `hang_up`."""

    holder: Holder | None = None
    tally: Tally  # of the version that has taken it
    reply_to: tuple[int, int, str] | None = None  # the caller's own segment for its reply
    http: tuple[Mapping[str, str], str] | None = None  # its headers and query
    # A short cut for a small final reply: it takes the body and the trailer, and ends the call.
    reply_at_once: Callable[[bytes, bytes], object] | None = None
    state: Any = None  # its session's, for the worker
    # Takes the next state before the reply goes out, or gives a failure to send in its place.
    keep_state: Callable[[Any], Failure | None] | None = None
    trace: Mapping[str, str] = {}  # the caller's, as headers
    is_request_kept = False  # the model may still use the request's memory
    holds_up_a_worker = False  # another model has made this call
    is_stream = False
    is_closed = False
    is_abandoned = False  # it was closed before it had ended
    is_paused = False
    has_ended = False  # no more responses will come
    started_at = 0.0
    _first_value_at = 0.0
    unread: Transfer | None = None  # only for a large reply or a stream
    _most_unread = 0  # bytes, beyond which its stream pauses
    _taken_bytes = 0  # of the response that the protocol is sending

    def __init__(
        self,
        request_id: str,
        model: Model,
        encoding: str,
        deadline: float,
        path: str,
        body: Body | bytes | link.Place,
        size: int,
        transfers: Transfers,
        wake: Callable[[], object],
        hang_up: Callable[[], object],
    ) -> None:
        self.id = request_id
        self._model = model
        self.encoding = encoding
        self.deadline = deadline
        self.path = path  # how the call came, for the metrics
        self.body: Body | bytes | link.Place | None = body
        self.size = size
        self.queued_at = time.monotonic()
        self._transfers = transfers
        self._wake = wake
        self._hang_up = hang_up
        self._responses: collections.deque[tuple[Response | Failure, int]] = collections.deque()

    def put(self, response: Response | Failure, most_unread: int = 0) -> None:
        if self.has_ended:
            return
        self.has_ended = isinstance(response, Failure) or response.is_final
        if isinstance(response, Failure):
            reports.ended(self._record().failed_with(response))
        elif not self.has_ended:
            self.is_stream = True
            if not self._first_value_at and not self.is_closed:
                self._first_value_at = time.monotonic()
            self.reply_at_once = None  # its last response has to come after the others
        if self.is_closed:
            return
        size = 0 if isinstance(response, Failure) else _memory_for(response)
        self._responses.append((response, size))
        if size:
            if self.unread is None:
                self.unread = Transfer(self._hang_up, is_upload=False)
                self._transfers.add(self.unread)
            if not self.unread.held:
                self.unread.moved_at = time.monotonic()
            self.unread.held += size
            self._most_unread = most_unread
            if self.unread.held > most_unread and not self.has_ended:
                self._set_paused(True)
        self._wake()

    def take(self) -> Response | Failure | None:
        """The next response, if there is one yet. The one before it counts as read."""
        if self.unread and self._taken_bytes:
            self.unread.held -= self._taken_bytes
            self.unread.moved_at = time.monotonic()
            self._set_paused(self.unread.held > self._most_unread)
        response, self._taken_bytes = self._responses.popleft() if self._responses else (None, 0)
        return response

    def fail(self, failure: Failure) -> None:
        if not self.has_ended:
            self.tally.count_failure(self._times(time.monotonic()), failure)
            self.put(failure)

    def cut(self, failure: Failure) -> None:
        """End a stream whose reader is too slow. It gets what it was sent, and then the failure."""
        self.fail(failure)
        if self.holder:
            self.holder.tell(self, link.LEFT)

    def take_state(self, state: Any) -> None:
        """Store its session's next state, or fail the call if the session refuses that."""
        if self.keep_state and not self.has_ended and (refusal := self.keep_state(state)):
            self.fail(refusal)

    def count_answer(
        self,
        body: Any,
        status: int,
        counts: Sequence[Any] | None,
        details: link.Details | None,
        now: float,
    ) -> None:
        """For the metrics and the log. Only a TensorHandler gives `counts`."""
        if counts is None:
            outcome = "answered" if status < 400 else code_for(status)
            sent = body if type(body) is int else len(body)
            counts = outcome, self.size, sent, 0, 0, 0, 0
        self.tally.count(self._times(now), counts)
        if details or self.is_abandoned or now - self.queued_at >= reports.from_seconds:
            self.report(counts, details)

    def count_abandoned(self) -> None:
        """Its caller left before a worker had it."""
        self.tally.count(self._times(time.monotonic()), (ABANDONED, 0, 0, 0, 0, 0, 0))

    def close(self) -> None:
        """The protocol is done with the job. If it has not ended, that cancels it."""
        self.is_closed = True
        self._responses.clear()
        self._wake = self._hang_up = _nothing
        self.reply_at_once = None
        if self.unread:
            self._transfers.discard(self.unread)
        if self.holder and not self.has_ended:
            self.is_abandoned = True
            self.holder.tell(self, link.LEFT)
            if not self.started_at:  # otherwise its worker's answer ends it
                self.report()

    def report(self, counts: Sequence[Any] = (), details: link.Details | None = None) -> None:
        """It has ended, but not with a `Failure`."""
        record = self._record()
        if counts:
            outcome, _, _, batch_size, *_ = counts
            if outcome == "probe":
                return
            record = record._replace(code=outcome, batch_size=batch_size)
        if details:
            error, traceback, steps = details
            record = record._replace(error=error, traceback=traceback, steps=steps)
        if self.is_abandoned and not record.is_failure:
            record = record._replace(code=ABANDONED)
        reports.ended(record)

    def release_body(self) -> None:
        if isinstance(self.body, Body) and not self.is_request_kept:
            self.body.release()
        self.body = None

    def for_worker(self, shares: bool) -> tuple[Any, ...]:
        body = self.body.for_worker(shares) if type(self.body) is Body else self.body
        return (
            body,
            self.id,
            self.encoding,
            self.deadline,
            self.queued_at,
            self.reply_to,
            self.http,
            self.state,
        )

    def _times(self, now: float) -> Times:
        path = "stream" if self.is_stream else self.path
        return path, now - self.queued_at, (self.started_at or now) - self.queued_at

    def _record(self) -> Record:
        return Record(
            Origin(self.id, self.trace),
            self._model.name,
            self._model.version,
            self.path,
            self.queued_at,
            time.monotonic(),
            self.started_at,
            self._first_value_at,
        )

    def _set_paused(self, is_paused: bool) -> None:
        if self.holder and is_paused != self.is_paused and not self.has_ended:
            self.holder.tell(self, link.PAUSED if is_paused else link.WAITING)
        self.is_paused = is_paused


def _memory_for(response: Response) -> int:
    """Zero for a small reply, which is not worth counting."""
    size = 0 if isinstance(response.body, int) else len(response.body)
    if response.is_final:
        return size if size >= SHARE_FROM_BYTES else 0
    return max(size, calls.LEAST_RESPONSE_BYTES)


def _nothing() -> None:
    pass
