"""The front's end of one worker: its process, its output, and the batch that it is running."""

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
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import psutil

from tensorferry.engines.native import reports
from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.metrics import Tally
from tensorferry.engines.native.zygote import Zygote
from tensorferry.errors import printable
from tensorferry.protocol import calls, link
from tensorferry.protocol.attachments import Attachments
from tensorferry.protocol.calls import Failure, Model, Response
from tensorferry.protocol.segments import SHARE_FROM_BYTES, data_of

_MAX_LINE_BYTES = 2**16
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

    _transport: Any = None
    _process: psutil.Process | None = None
    _is_disconnected = False
    _has_crashed = False
    _has_exited = False
    _batches = 0

    def __init__(self, owner: Owner, zygote: Zygote, turn: int, load: Mapping[str, Any]) -> None:
        self._owner = owner
        self.turn = turn  # which decides its GPU
        self._load = {**load, "notes_steps": reports.spans is not None}
        self.batch: dict[int, Job] = {}  # by slot on the page
        self.started = time.time()
        self.active_at = float("inf")  # when it was forked, got a batch or last sent a response
        self._released: list[int] = []
        self._unread = bytearray()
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
            page.write(bytes(1 + owner.model.batch_size))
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

    def run(self, jobs: Sequence[Job]) -> None:
        self._batches += 1
        batch = []
        self.batch = dict(enumerate(jobs, link.BEGUN + 1))
        for slot, job in self.batch.items():
            self._page[slot] = link.WAITING
            batch.append(job.for_worker(self.facts["shares"]))
        # Before the write, after which the worker may run ahead of this process.
        now = self.active_at = time.monotonic()
        released = self._take_released() if self._released else ()
        self._transport.write(link.pack(link.BATCH, released, self._batches % 256, batch))
        for job in jobs:
            job.holder = self
            job.started_at = now

    def tell(self, job: Job, state: int) -> None:
        self._page[link.BEGUN + 1 + list(self.batch.values()).index(job)] = state
        if job.is_paused:  # the pause was the caller's, and does not count against the worker
            self.active_at = time.monotonic()

    def set_threads(self, count: int) -> None:
        if self._is_connected():
            self._transport.write(link.pack(link.THREADS, count))

    def release_segments(self) -> None:
        """A batch does this too, so it matters only for an idle worker."""
        if self._released and not self.batch and self._is_connected():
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
        size = int.from_bytes(data[: link.LENGTH_BYTES], "little")
        if not self._unread and len(data) == link.LENGTH_BYTES + size:  # the usual case
            self._handle(*link.unpack(data[link.LENGTH_BYTES :]))
            return
        unread = self._unread
        unread += data
        while len(unread) >= link.LENGTH_BYTES:
            end = link.LENGTH_BYTES + int.from_bytes(unread[: link.LENGTH_BYTES], "little")
            if len(unread) < end:
                return
            message = link.unpack(unread[link.LENGTH_BYTES : end])
            del unread[:end]
            self._handle(*message)

    def connection_lost(self, error: Exception | None) -> None:
        self._is_disconnected = True
        self._has_crashed = not self.is_leaving or bool(self.batch)
        self.kill()
        jobs, self.batch = list(self.batch.values()), {}
        has_begun = self._page[link.BEGUN] == self._batches % 256
        for job in jobs:
            job.holder = None
            if has_begun:
                job.is_request_kept = True  # the process may not be gone yet
                job.release_body()
                self._fail(job, calls.worker_died())
            else:
                job.started_at = 0
                if job.is_abandoned:
                    job.report()
        self._owner.worker_has_failed(self, [] if has_begun else jobs)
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
        elif kind == link.READY:
            self._read_output()
            self.is_ready = True
            self.ready_at = time.monotonic()
            [self.facts] = parts
            self._owner.worker_is_free(self)
        else:
            [self.error] = parts

    def _deliver(self, responses: list[Any], metrics: list[Any], ending: Any) -> None:
        """`ending` comes with a batch's last responses. Callers come first, and counting last."""
        jobs = self.batch
        answered = []
        kept, has_lost_device = ending or (jobs, False)
        for slot, response, failure, counts, details, state in responses:
            job = jobs[slot]
            job.is_request_kept = slot in kept
            was_open = not job.has_ended
            if state is not None and was_open and job.keep_state:
                job.keep_state(state)
            if response is None:
                self._fail(job, Failure(*failure))
            elif job.reply_at_once and was_open and _is_small_reply(response):
                job.has_ended = True
                job.reply_at_once(response[0], response[4])
                answered.append((job, response, counts, details))
            elif attached := self._attached(response):
                job.put(attached, self._owner.model.limits.large_response)
                if attached.is_final and was_open:
                    answered.append((job, attached, counts, details))
            else:
                self._fail(job, calls.from_handler(_REPLY_OUT_OF_REACH, 500))
                self.tell(job, link.LEFT)
        now = self.active_at = time.monotonic()
        if ending:
            self.batch = {}
            self.has_answered = True
            for slot, job in jobs.items():
                job.holder = None
                job.is_request_kept = slot in kept
                job.release_body()
            if has_lost_device:
                self.kill("its device failed")
            self._owner.worker_is_free(self)
        for job, response, counts, details in answered:
            self._owner.tally.count(job, response[0], response[1], counts, now)
            if details or job.is_abandoned or now - job.queued_at >= reports.from_seconds:
                job.report(response[1], counts, details)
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

    def _fail(self, job: Job, failure: Failure) -> None:
        if not job.has_ended:
            self._owner.tally.count_failure(job, failure)
            job.put(failure)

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
