"""The front's end of one worker: its process, its output, and the calls that it has."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import mmap
import os
import signal
import socket
import tempfile
import time
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import psutil

from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.pipelines import InnerCall, Server
from tensorferry.engines.native.reporting import reports
from tensorferry.engines.native.reporting.metrics import Tally
from tensorferry.engines.native.zygote import Zygote
from tensorferry.errors import printable
from tensorferry.protocol import calls, link
from tensorferry.protocol.attachments import Attachments
from tensorferry.protocol.calls import Failure, Model, Response
from tensorferry.protocol.segments import SHARE_FROM_BYTES, data_of

_MAX_LINE_BYTES = 2**16
_QUICK_S = 0.001
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # as the disk may be full
_REPLY_OUT_OF_REACH = "Worker died. Or the server is out of descriptors, and cannot get its reply."
_attachments = Attachments()
_log = logging.getLogger(__name__)


class Owner(Protocol):
    """The version that a worker serves."""

    model: Model
    tally: Tally

    def worker_is_free(self, worker: Worker) -> None: ...

    def worker_has_failed(self, worker: Worker, unstarted: Sequence[Job]) -> None:
        """It takes no more batches. The jobs that it had not begun can go to another worker."""

    def worker_has_ended(self, worker: Worker) -> None:
        """Its process is gone, and with it the memory that a new one needs."""


class Worker(asyncio.Protocol):
    """Raises OSError if the process cannot be started."""

    pid = -1
    is_ready = False  # it has loaded the model
    ready_at = 0.0
    is_leaving = False  # it takes no more batches
    has_answered = False
    error: str | None = None  # why it ended, unless it was asked to
    facts: Mapping[str, Any] = {}
    inner_call: InnerCall | None = None  # which it is waiting for

    _transport: Any = None
    _process: psutil.Process | None = None
    _is_disconnected = False
    _has_crashed = False
    _has_exited = False
    _batches = 0
    _sent: Sequence[Collection[int]] = ()  # the slots of each batch in the latest message
    _sent_at = 0.0
    _ahead: Iterator[Sequence[Job]] = iter(())  # the batches sent that it has not begun

    def __init__(
        self, owner: Owner, server: Server, zygote: Zygote, turn: int, load: Mapping[str, Any]
    ) -> None:
        self._owner = owner
        self._server = server
        self.turn = turn  # which decides its GPU
        self._load = {**load, "notes_steps": reports.spans is not None}
        self.jobs: dict[int, Job] = {}  # its batch and its open streams, by slot on the page
        self.started = time.time()
        self.active_at = float("inf")  # when it was forked, got a batch or last sent a response
        self._released: list[int] = []
        self._unpacker = link.Unpacker()
        self._line = b""
        self._loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._socket, far_end = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(far_end)
            self._output, output = os.pipe()
            ours.callback(os.close, self._output)
            theirs.callback(os.close, output)
            page = theirs.enter_context(tempfile.TemporaryFile(buffering=0, dir=_IN_MEMORY))
            page.write(
                bytes(link.FIRST_SLOT + link.MAX_STREAMS + link.MAX_AHEAD + owner.model.batch_size)
            )
            self._page = mmap.mmap(page.fileno(), 0)
            self.id = zygote.fork(self, [far_end.fileno(), page.fileno(), output])
            ours.pop_all()
        os.set_blocking(self._output, False)
        self._loop.add_reader(self._output, self._read_output)
        connecting = self._loop.connect_accepted_socket(lambda: self, self._socket)
        self._connecting = asyncio.ensure_future(connecting)

    @property
    def has_begun_a_call(self) -> bool:
        return self._batches > 0

    @property
    def is_held_up(self) -> bool:
        """Whether it can do nothing until a stream's reader has caught up."""
        return bool(self.jobs) and bool(self._page[link.HELD_UP])

    def is_quick(self) -> bool:
        """Whether its latest calls took hardly longer than it takes to send it the next."""
        return time.monotonic() - self._sent_at < _QUICK_S * len(self._sent)

    def run(self, batches: Sequence[Sequence[Job]]) -> None:
        sent: list[dict[int, Any]] = []
        slot = link.FIRST_SLOT
        now = self.active_at = self._sent_at = time.monotonic()
        for jobs in batches:
            sent.append(batch := {})
            for job in jobs:
                while slot in self.jobs:
                    slot += 1
                self.jobs[slot] = job
                self._page[slot] = link.WAITING
                batch[slot] = job.for_worker(self.facts["shares"])
        released = self._take_released() if self._released else ()
        self._transport.write(link.pack(link.BATCHES, released, sent))
        self._batches += len(sent)
        self._sent = [*map(list, sent)]
        self._ahead = iter(batches[1:])
        for jobs in batches:
            for job in jobs:
                job.holder = self
                job.started_at = now

    def tell(self, job: Job, state: int) -> None:
        self._page[next(slot for slot, each in self.jobs.items() if each is job)] = state
        if state == link.LEFT and self.inner_call and self.inner_call.parent is job:
            self.inner_call.cancel()
        if job.is_paused:  # the pause was the caller's, and does not count against the worker
            self.active_at = time.monotonic()

    def set_threads(self, count: int) -> None:
        if self._is_connected():
            self._transport.write(link.pack(link.THREADS, count))

    def release_segments(self) -> None:
        """A batch does this too, so it matters only for a worker that is idle or streams."""
        if self._released and self._is_connected():
            self._transport.write(link.pack(link.RELEASE, self._take_released()))

    def kill(self, why: str | None = None) -> None:
        self.is_leaving = True
        self.error = self.error or why
        self.active_at = float("inf")
        if self._process:
            with contextlib.suppress(psutil.Error):
                self._process.kill()

    # The zygote calls these.

    def forked(self, pid: int) -> None:
        self.pid = pid
        self.active_at = time.monotonic()
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
        if self.is_leaving:
            self.kill()

    def ended(self, code: int | None) -> None:
        self._has_exited = True
        if self.pid > 0:  # what it has started may hold a GPU's memory, or a port
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        if code is None:
            self.kill("the process that it forked from has ended; the server's log says why")
        elif self._is_unexpected():
            self.error = self.error or _why_ended(code)
        if self._is_disconnected:
            self._finish()
        else:  # a child of the worker may keep the socket open; what was sent can still be read
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RD)

    # The event loop calls these.

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(0)  # or uvloop delays a write until its next turn
        transport.write(link.pack(link.LOAD, self._load))

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            self._handle(*message)

    def connection_lost(self, error: Exception | None) -> None:
        self._is_disconnected = True
        self._has_crashed = not self.is_leaving or bool(self.jobs)
        self.kill()
        if self.inner_call:
            self.inner_call.cancel()
        jobs, self.jobs = self.jobs, {}
        begun = len(self._sent) - (self._batches - self._page[link.BEGUN]) % 256
        waiting = {slot for batch in self._sent[begun:] for slot in batch}
        unstarted = []
        for slot, job in jobs.items():
            job.holder = None
            if slot not in waiting:
                job.is_request_kept = True  # the process may not be gone yet
                job.release_body()
                job.fail(calls.worker_died())
            else:
                unstarted.append(job)
                job.started_at = 0
                if job.is_abandoned:
                    job.report()
        self._owner.worker_has_failed(self, unstarted)
        if self._has_exited:
            self._finish()

    def _is_connected(self) -> bool:
        return self._transport is not None and not self._transport.is_closing()

    def _is_unexpected(self) -> bool:
        return self._has_crashed if self._is_disconnected else not self.is_leaving

    def _take_released(self) -> list[int]:
        """Another thread may add to the list meanwhile."""
        released = self._released[:]
        del self._released[: len(released)]
        return released

    def _handle(self, kind: str, *parts: Any) -> None:
        if kind == link.RESPONSES:
            self._deliver(*parts)
        elif kind == link.CALL:
            self._call_model(*parts)
        elif kind == link.READY:
            self._read_output()
            self.is_ready = True
            self.ready_at = time.monotonic()
            [self.facts] = parts
            self._owner.worker_is_free(self)
        else:
            [self.error] = parts

    def _call_model(self, slot: int | None, *call: Any) -> None:
        parent = None if slot is None else self.jobs[slot]
        self.inner_call = InnerCall(self._server, parent, self._answer_inner_call)
        if parent and (parent.is_closed or parent.has_ended):
            self.inner_call.cancel()
        else:
            self.inner_call.start(*call)

    def _answer_inner_call(self, *answer: Any) -> None:
        assert self.inner_call
        # The other model has timeouts of its own.
        self.active_at += max(time.monotonic() - max(self.inner_call.started_at, self.active_at), 0)
        self.inner_call = None
        if self._is_connected():
            self._transport.write(link.pack(link.ANSWER, *answer))

    def _deliver(self, responses: list[Any], metrics: list[Any], ending: Any) -> None:
        """`ending` has the slots that it is done with. Callers come first, and counting last."""
        jobs = self.jobs
        answered = []
        ended, kept, is_free, has_lost_device = ending or ((), jobs, False, False)
        for slot, response, failure, counts, details, state in responses:
            job = jobs[slot]
            job.is_request_kept = slot in kept
            if state is not None:
                job.take_state(state)
            was_open = not job.has_ended
            if response is None:
                job.fail(Failure(*failure))
            elif job.reply_at_once and was_open and _is_small_reply(response):
                job.has_ended = True
                job.reply_at_once(response[0], response[4])
                answered.append((job, response, counts, details))
            elif attached := self._attached(response):
                job.put(attached, self._owner.model.limits.large_response)
                if attached.is_final and was_open:
                    answered.append((job, attached, counts, details))
            else:
                job.fail(calls.from_handler(_REPLY_OUT_OF_REACH, 500))
                self.tell(job, link.LEFT)
        now = self.active_at = time.monotonic()
        for slot in ended:
            job = jobs.pop(slot)
            job.holder = None
            job.is_request_kept = slot in kept
            job.release_body()
        if has_lost_device:
            self.kill("its device failed")
        if is_free:
            self.has_answered = True
            self._owner.worker_is_free(self)
        elif ending:
            for job in next(self._ahead, ()):
                job.started_at = now
        if self.is_leaving and not jobs:
            self.kill()
        for job, response, counts, details in answered:
            job.count_answer(response[0], response[1], counts, details, now)
        if metrics:
            self._owner.tally.add_handler_metrics(metrics)

    def _attached(self, fields: tuple[Any, ...]) -> Response | None:
        """The worker gets its segment back once the last view of the body is gone."""
        if type(place := fields[0]) is not tuple:
            return Response(*fields)
        if not (mapping := _attachments.get(place[:3])):
            self._released.append(place[1])
            return None
        memory = data_of(mapping)
        weakref.finalize(memory, self._released.append, place[1])
        return Response(memory.data[: place[3]], *fields[1:])

    def _finish(self) -> None:
        self._read_output()
        self._loop.remove_reader(self._output)
        os.close(self._output)
        self._page.close()
        self._owner.worker_has_ended(self)

    def _read_output(self) -> None:
        try:
            data = os.read(self._output, _MAX_LINE_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._output)
        *lines, self._line = (self._line + data).split(b"\n")
        if self._line and (not data or len(self._line) > _MAX_LINE_BYTES):
            lines.append(self._line)
            self._line = b""
        model = self._owner.model
        source = printable(f"W-{self.id}-{model.name}_{model.version}-stdout")
        extra = {"source": source, "about": {"model": model.name, "version": model.version}}
        for line in lines:
            _log.info("%s", printable(line.decode(errors="replace")), extra=extra)


def _is_small_reply(fields: tuple[Any, ...]) -> bool:
    body, _, _, is_final, _ = fields
    return is_final and type(body) is bytes and len(body) < SHARE_FROM_BYTES


def _why_ended(code: int) -> str:
    if code == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return f"it crashed with signal {-code}" if code < 0 else f"it exited with code {code}"
