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

from tensorferry.engines.native.jobs import Job
from tensorferry.engines.native.metrics import Tally
from tensorferry.engines.native.zygote import Zygote
from tensorferry.errors import printable
from tensorferry.protocol import calls, link
from tensorferry.protocol.attachments import Attachments
from tensorferry.protocol.calls import Failure, Model, Response
from tensorferry.protocol.segments import Reference, data_of

_MAX_LINE_BYTES = 2**16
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
        self._load = load
        self.batch: dict[str, Job] = {}  # by id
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
            page = theirs.enter_context(tempfile.TemporaryFile(buffering=0))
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
        now = self.active_at = time.monotonic()
        self._batches += 1
        for slot, job in enumerate(jobs, link.BEGUN + 1):
            self._page[slot] = link.WAITING
            self.batch[job.id] = job
            job.holder = self
            job.started_at = now
        shares = self.facts["shares"]
        batch = [job.for_worker(shares) for job in jobs]
        self._transport.write(link.pack(link.BATCH, self._take_released(), batch))

    def tell(self, job: Job, state: int) -> None:
        self._page[link.BEGUN + 1 + list(self.batch).index(job.id)] = state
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
        transport.write(link.pack(link.LOAD, self._load))

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= link.LENGTH.size:
            end = link.LENGTH.size + link.LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                return
            kind, *parts = link.unpack(unread[link.LENGTH.size : end])
            del unread[:end]
            if kind == link.RESPONSES:
                self._deliver(*parts)
            elif kind == link.READY:
                self._read_output()
                self.is_ready = True
                [self.facts] = parts
                self._owner.worker_is_free(self)
            else:
                [self.error] = parts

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

    def _deliver(self, responses: list[Any], metrics: list[Any], ending: Any) -> None:
        now = self.active_at = time.monotonic()
        tally, most_unread = self._owner.tally, self._owner.model.limits.large_response
        jobs = self.batch
        if ending:  # first, so that the worker does not wait while the responses are sent
            kept, has_lost_device = ending
            self.batch = {}
            self.has_answered = True
            for job in jobs.values():
                job.holder = None
                job.is_request_kept = job.id in kept
                job.release_body()
        attached = [self._attached(response) for _, response, _, _ in responses]
        if ending:
            if has_lost_device:
                self.kill("its device failed")
            self._owner.worker_is_free(self)
        for (job_id, _, failure, counts), response in zip(responses, attached):
            job = jobs[job_id]
            job.is_request_kept |= not ending
            if response is None:
                self._fail(job, Failure(*failure) if failure else calls.worker_died())
                continue
            was_open = not job.has_ended
            job.put(response, most_unread)
            if response.is_final and was_open:
                tally.count(job, response, counts, now)
        if metrics:
            tally.add_handler_metrics(metrics)

    def _attached(self, fields: tuple[Any, ...] | None) -> Response | None:
        """The worker gets its segment back once the last view of the body is gone."""
        if fields is None or type(fields[0]) is not tuple:
            return fields and Response(*fields)  # type: ignore[return-value]
        pid, descriptor, secret, size = fields[0]
        if not (mapping := _attachments.get(Reference(pid, descriptor, secret))):
            self._released.append(descriptor)
            return None
        memory = data_of(mapping)
        weakref.finalize(memory, self._released.append, descriptor)
        return Response(memory.data[:size], *fields[1:])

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
        source = {"source": printable(f"W-{self.id}-{model.name}_{model.version}-stdout")}
        for line in lines:
            _log.info("%s", printable(line.decode(errors="replace")), extra=source)


def _why_ended(code: int) -> str:
    if code == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return f"it crashed with signal {-code}" if code < 0 else f"it exited with code {code}"
