"""A native worker's end of its link to the front: the socket, the page and the segments."""

from __future__ import annotations

import collections
import mmap
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from tensorferry import sockets
from tensorferry.cgroups import usable_cpus
from tensorferry.protocol import calls, link
from tensorferry.protocol.attachments import OUT_OF_REACH, Attachments
from tensorferry.protocol.calls import Failure, Response
from tensorferry.protocol.pool import Pool
from tensorferry.protocol.segments import DATA_START, SHARE_FROM_BYTES, Segment, data_of
from tensorferry.wire.encoder import Message
from tensorferry.wire.memory import copy_bytes
from tensorferry.wire.pieces import Pieces
from tensorferry.worker import reporting
from tensorferry.worker.exchange import Exchange
from tensorferry.worker.jobs import Body, Job

PAUSE_S = 0.002  # between two looks at whether a reader has caught up

_MAX_LENT = 64  # each segment takes a descriptor
_READ_BYTES = 2**16


class Link:
    """`check_device` is called after each failure."""

    shares = False  # whether the two can reach each other's memory

    def __init__(
        self, front: socket.socket, page: mmap.mmap, check_device: Callable[[], object]
    ) -> None:
        self._front = front
        self._input = sockets.Input(front)
        self._has_spare_core = usable_cpus() > 1
        self._unpacker = link.Unpacker()
        self._received: collections.deque[Any] = collections.deque()
        self._sending = threading.Lock()  # a handler may stream from a thread of its own
        self.page = page
        self.check_device = check_device
        self.attachments = Attachments()
        self.responses: list[Any] = []
        self.ended: list[int] = []  # the slots that have been answered since `finish`
        self.metrics: list[Any] = []
        self._requests_in_memory: dict[int, Callable[[], object]] = {}  # by slot
        self._pool = Pool()
        self._lent: dict[int, Segment] = {}  # by descriptor

    def receive(self) -> Any:
        """Raises `ConnectionError` once the front has hung up."""
        while not self._received:
            self._read()
        return self._received.popleft()

    def has_message(self, within: float) -> bool:
        return bool(self._received or self._input.is_ready(within))

    def send(self, *message: Any) -> None:
        with self._sending:
            self._front.sendall(link.pack(*message))

    def ask(self, *call: Any) -> Any:
        """Call another model. Messages that come before its answer wait for `receive`."""
        self.send(link.CALL, *call)
        while not (answer := next((m for m in self._received if m[0] == link.ANSWER), None)):
            self._read()
        self._received.remove(answer)
        return answer[1:]

    def flush(self, ending: tuple[Any, ...] | None = None) -> None:
        with self._sending:
            responses, self.responses = self.responses, []
            metrics, self.metrics = self.metrics, []
            self._front.sendall(link.pack(link.RESPONSES, responses, metrics, ending))

    def finish(self, is_free: bool, has_lost_device: bool) -> None:
        """Give back the slots that have ended. Nothing of ours may still refer to their jobs."""
        ended, self.ended = self.ended, []
        kept = self._kept_requests(ended) if self._requests_in_memory else ()
        self.flush((ended, kept, is_free, has_lost_device))

    def hold_on(self) -> None:
        """Wait a moment for a stream's reader. Until `go_on`, the front may end the stream."""
        if self.responses:
            self.flush()
        self.page[link.HELD_UP] = True
        time.sleep(PAUSE_S)

    def go_on(self) -> None:
        self.page[link.HELD_UP] = False

    def attach(self, job: LinkedJob, place: link.Place) -> bool:
        if not (mapping := self.attachments.get(place[:3])):
            job.send(calls.bad_request(OUT_OF_REACH))
            return False
        memory = data_of(mapping)
        self._requests_in_memory[job.slot] = weakref.ref(memory)
        job.body = memory.data[: place[3]]
        return True

    def lend(self, size: int) -> Segment | None:
        """A segment for a response's body, which is the front's until it releases it."""
        if not self.shares or len(self._lent) >= _MAX_LENT:
            return None
        try:
            segment = self._pool.take(size)
        except OSError:
            return None
        self._lent[segment.reference.fd] = segment
        return segment

    def take_back(self, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            self._pool.give_back(self._lent.pop(descriptor))

    def _kept_requests(self, slots: list[int]) -> list[int]:
        """If the model has kept a request's memory, nobody may reuse that."""
        memories = ((slot, self._requests_in_memory.pop(slot, None)) for slot in slots)
        return [slot for slot, memory in memories if memory and memory() is not None]

    def _read(self) -> None:
        self._input.wait(None, self._has_spare_core)
        if not (data := self._front.recv(_READ_BYTES)):
            raise ConnectionAbortedError("the front has hung up")
        self._received += self._unpacker.feed(data)


class LinkedJob(Job):
    _counts: tuple[Any, ...] | None = None
    _details: link.Details | None = None  # with these, the front reports the call
    _next_state: Any = None
    _reserved: Segment | None = None  # for its final response, which a GPU may have written there
    is_answered = False

    def __init__(self, front: Link, slot: int, about: tuple[Any, ...]) -> None:
        self._link = front
        self.slot = slot  # on the page. The front knows the call by it
        _, self.id, self.encoding, self.deadline, self.queued_at, self._reply_to, *more = about
        http, self.state = more
        if http:
            self.headers, self.query = http

    def has_left(self) -> bool:
        return self.is_answered or self._link.page[self.slot] == link.LEFT

    def place(self, body: Body, *, is_final: bool = True) -> Any:
        """Bytes, a `Place`, or just the size if the body is in the caller's own segment."""
        if type(body) is Message and body.data_size < SHARE_FROM_BYTES:
            return body.to_bytes()
        size = body.size if isinstance(body, Message) else len(body)
        if size < SHARE_FROM_BYTES:
            return bytes(body)  # type: ignore[arg-type]
        if is_final and (mapping := self._callers_segment(size)):
            _write(body, memoryview(mapping)[DATA_START:])
            return size
        if self.has_left():
            return b""
        segment = self._own_segment(size) if is_final else self._link.lend(size)
        if not segment:
            return super().place(body)
        _write(body, segment.data)
        if is_final:
            self._reserved = None
        return (*segment.reference, size)

    def segment_for(self, size: int) -> mmap.mmap | None:
        if mapping := self._callers_segment(size):
            return mapping
        segment = self._own_segment(size)
        return segment.mapping if segment else None

    def _callers_segment(self, size: int) -> mmap.mmap | None:
        mapping = self._reply_to and self._link.attachments.get(self._reply_to)
        return mapping if mapping and len(mapping) >= DATA_START + size else None

    def _own_segment(self, size: int) -> Segment | None:
        if not self._reserved or self._reserved.capacity < size:
            self._end_reservation()
            self._reserved = self._link.lend(size)
        return self._reserved

    def _end_reservation(self) -> None:
        if self._reserved:
            self._link.take_back([self._reserved.reference.fd])
            self._reserved = None

    def count(self, exchange: Exchange) -> None:
        self._counts, self._details = reporting.report_of(exchange)
        if self._counts[0] == "answered":
            self._next_state = exchange.next_state

    def reply(self, body: Any, trailer: bytes) -> None:
        self._end((body, 200, {}, True, trailer), None)

    def send(self, response: Response | Failure) -> None:
        if isinstance(response, Failure):
            self._link.check_device()
            self._end(None, response.args)
        elif response.is_final:
            if response.status >= 400:
                self._link.check_device()
                self._details = self._details or ("", [], {})
            self._end(tuple(response), None)
        else:
            self.send_value(response)
            self.wait_for_reader()

    def send_value(self, response: Response) -> None:
        if not self.is_answered:
            self._link.responses.append((self.slot, tuple(response), None, None, None, None))
            self._link.flush()

    def is_paused(self) -> bool:
        return not self.is_answered and self._link.page[self.slot] == link.PAUSED

    def wait_for_reader(self) -> None:
        while self.is_paused():
            self._link.hold_on()
        self._link.go_on()

    def flush(self) -> None:
        self._link.go_on()  # as a stream's step comes next
        if self._link.responses:
            self._link.flush()

    def _end(self, response: tuple[Any, ...] | None, failure: tuple[Any, ...] | None) -> None:
        if not self.is_answered:
            self.is_answered = True
            self._link.ended.append(self.slot)
            if self._reserved:
                self._end_reservation()
            self._link.responses.append(
                (self.slot, response, failure, self._counts, self._details, self._next_state)
            )


def _write(body: Body, memory: memoryview) -> None:
    if isinstance(body, (Message, Pieces)):
        body.write_into(memory)
    else:
        copy_bytes(memory[: len(body)], memoryview(body))
