"""A worker of the native server: receive a batch, run it, and send its responses."""

from __future__ import annotations

import gc
import importlib
import mmap
import os
import re
import socket
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error
from tensorferry.protocol import calls, link
from tensorferry.protocol.attachments import OUT_OF_REACH, Attachments
from tensorferry.protocol.calls import Failure, Limits, Model, Response
from tensorferry.protocol.pool import Pool
from tensorferry.protocol.segments import (
    DATA_START,
    SHARE_FROM_BYTES,
    Reference,
    Segment,
    can_attach,
    data_of,
)
from tensorferry.wire.encoder import Message
from tensorferry.wire.memory import copy_bytes
from tensorferry.worker import log, reporting
from tensorferry.worker.exchange import Exchange
from tensorferry.worker.gpus import gpu_for, has_failed
from tensorferry.worker.jobs import Body, Job
from tensorferry.worker.service import Service

_MAX_LENT = 64  # each segment takes a descriptor
_PAUSE_S = 0.002


class Worker:
    def __init__(self, front: socket.socket, page: mmap.mmap) -> None:
        self._front = front
        self._input = open(front.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._sending = threading.Lock()  # a handler may stream from a thread of its own
        self.page = page
        self.attachments = Attachments()
        self.responses: list[Any] = []
        self._metrics: list[Any] = []
        self._requests_in_memory: dict[int, Callable[[], object]] = {}  # by slot
        self._pool = Pool()
        self._lent: dict[int, Segment] = {}  # by descriptor
        self._shares = False
        self._threads = 0

    def serve(self) -> None:
        """Returns if the model fails to load, or when the front hangs up."""
        if not (message := self._receive()) or not self._load(**message[1]):
            return
        gc.freeze()  # so that a collection does not hold up calls
        with self._service.mode():
            while message := self._receive():
                if message[0] == link.BATCH:
                    self.take_back(message[1])
                    self.page[link.BEGUN] = message[2]
                    self._run(message[3])
                    if self._service.host.has_lost_device:
                        log.write("the device has failed, so another worker replaces this one")
                    self.flush(ends_batch=True)
                elif message[0] == link.RELEASE:
                    self.take_back(message[1])
                else:
                    self._set_threads(message[1])

    def flush(self, *, ends_batch: bool = False) -> None:
        ending = None
        if ends_batch:  # if the model has kept a request's memory, nobody may reuse that
            kept = self._kept_requests() if self._requests_in_memory else ()
            ending = kept, self._service.host.has_lost_device
        with self._sending:
            responses, self.responses = self.responses, []
            metrics, self._metrics = self._metrics, []
            self._front.sendall(link.pack(link.RESPONSES, responses, metrics, ending))

    def lend(self, size: int) -> Segment | None:
        """A segment for a response's body, which is the front's until it releases it."""
        if not self._shares or len(self._lent) >= _MAX_LENT:
            return None
        try:
            segment = self._pool.take(size)
        except OSError:
            return None
        self._lent[segment.reference.fd] = segment
        return segment

    def check_device(self) -> None:
        """Call after a failure. A TensorHandler has checked for itself."""
        if not self._service.host.is_used and has_failed(self._gpu_id):
            self._service.host.device_failed()

    def take_back(self, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            self._pool.give_back(self._lent.pop(descriptor))

    def _kept_requests(self) -> list[int]:
        requests, self._requests_in_memory = self._requests_in_memory, {}
        return [slot for slot, memory in requests.items() if memory() is not None]

    def _run(self, batch: list[Any]) -> None:
        jobs = []
        messages = []
        for slot, about in enumerate(batch, link.BEGUN + 1):
            job = _Job(self, slot, about)
            if type(about[0]) is bytes:
                job.body = memoryview(bytearray(about[0]))
            elif not self._attach(job, about[0]):
                continue
            jobs.append(job)
            if job.encoding == calls.MESSAGE:
                messages.append((job, None))
        try:
            if len(messages) == len(jobs) and self._service.host.runs_batches:
                self._service.host.run(messages)
            else:
                self._service.predict(jobs)
        except Exception as cause:  # TorchServe's worker would end, as on an unsendable header
            log.write("the handler's reply could not be sent", cause)
        for job in jobs:
            if not job.is_answered:
                job.send(calls.from_handler("Prediction failed", 503))

    def _attach(self, job: _Job, place: link.Place) -> bool:
        if not (mapping := self.attachments.get(place[:3])):
            job.send(calls.bad_request(OUT_OF_REACH))
            return False
        memory = data_of(mapping)
        self._requests_in_memory[job.slot] = weakref.ref(memory)
        job.body = memory.data[: place[3]]
        return True

    def _receive(self) -> Any:
        try:
            length = self._input.read(link.LENGTH_BYTES)
            return length and link.unpack(self._input.read(int.from_bytes(length, "little")))
        except ConnectionError:
            return None

    def _load(
        self,
        model: dict[str, Any],
        folder: str,
        gpus: list[Any],
        threads: int,
        hidden_variables: str,
        no_sharing: str | None,
        segment: list[Any] | None,
        notes_steps: bool,
    ) -> bool:
        try:
            for name in [name for name in os.environ if re.fullmatch(hidden_variables, name)]:
                del os.environ[name]
            importlib.invalidate_caches()  # packages may have been installed since the fork
            self._threads = torch.get_num_threads()
            self._set_threads(threads)
            reporting.collect_metrics(lambda: self._metrics)
            served = Model(**{**model, "limits": Limits(*model["limits"])})
            gpu_id = self._gpu_id = gpu_for(*gpus)
            self._service = Service(
                served, Path(folder), gpu_id, no_sharing, notes_steps=notes_steps
            )
        except BaseException as cause:
            log.write("the model failed to load", cause)
            self._front.sendall(link.pack(link.LOAD_FAILED, _described(cause)))
            return False
        self._shares = segment is not None and can_attach(Reference(*segment))
        self._front.sendall(link.pack(link.READY, self._facts(gpu_id)))
        return True

    def _facts(self, gpu_id: int | None) -> dict[str, Any]:
        has_gpu = gpu_id is not None and torch.cuda.is_available()
        facts = {"shares": self._shares, "device": f"cuda:{gpu_id}" if has_gpu else "cpu"}
        if not self._service.host.is_used:
            return {**facts, "shares_passes": None, "notes": []}
        runner = self._service.host.runner
        notes = [*runner.notes, *(f"warning: {warning}" for warning in runner.warnings)]
        facts |= {"device": str(runner.handler.device), "shares_passes": bool(runner.batcher.plans)}
        return {**facts, "notes": notes, "keeps_state": runner.keeps_state}

    def _set_threads(self, count: int) -> None:
        """The worker's share of the cores, unless the user or the handler has chosen."""
        if count and torch.get_num_threads() == self._threads:
            torch.set_num_threads(count)
            os.environ["OMP_NUM_THREADS"] = str(count)  # for other libraries, and child processes
            self._threads = count


class _Job(Job):
    _counts: tuple[Any, ...] | None = None
    _details: link.Details | None = None  # with these, the front reports the call
    _next_state: Any = None
    _reserved: Segment | None = None  # for its final response, which a GPU may have written there
    is_answered = False

    def __init__(self, worker: Worker, slot: int, about: tuple[Any, ...]) -> None:
        self._worker = worker
        self.slot = slot  # on the page. The front knows the call by it
        _, self.id, self.encoding, self.deadline, self.queued_at, self._reply_to, *more = about
        http, self.state = more
        if http:
            self.headers, self.query = http

    def has_left(self) -> bool:
        return self.is_answered or self._worker.page[self.slot] == link.LEFT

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
        segment = self._own_segment(size) if is_final else self._worker.lend(size)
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
        mapping = self._reply_to and self._worker.attachments.get(self._reply_to)
        return mapping if mapping and len(mapping) >= DATA_START + size else None

    def _own_segment(self, size: int) -> Segment | None:
        if not self._reserved or self._reserved.capacity < size:
            self._end_reservation()
            self._reserved = self._worker.lend(size)
        return self._reserved

    def _end_reservation(self) -> None:
        if self._reserved:
            self._worker.take_back([self._reserved.reference.fd])
            self._reserved = None

    def count(self, exchange: Exchange) -> None:
        self._counts, self._details = reporting.report_of(exchange)
        if self._counts[0] == "answered":
            self._next_state = exchange.next_state

    def reply(self, body: Any, trailer: bytes) -> None:
        self._end((body, 200, {}, True, trailer), None)

    def send(self, response: Response | Failure) -> None:
        if isinstance(response, Failure):
            self._worker.check_device()
            self._end(None, response.args)
        elif response.is_final:
            if response.status >= 400:
                self._worker.check_device()
                self._details = self._details or ("", [], {})
            self._end(tuple(response), None)
        elif not self.is_answered:
            self._worker.responses.append((self.slot, tuple(response), None, None, None, None))
            self._worker.flush()
            while self._worker.page[self.slot] == link.PAUSED:
                time.sleep(_PAUSE_S)

    def flush(self) -> None:
        if self._worker.responses:
            self._worker.flush()

    def _end(self, response: tuple[Any, ...] | None, failure: tuple[Any, ...] | None) -> None:
        if not self.is_answered:
            self.is_answered = True
            if self._reserved:
                self._end_reservation()
            self._worker.responses.append(
                (self.slot, response, failure, self._counts, self._details, self._next_state)
            )


def _write(body: Body, memory: memoryview) -> None:
    if isinstance(body, Message):
        body.write_into(memory)
    else:
        copy_bytes(memory[: len(body)], memoryview(body))


def _described(error: BaseException) -> str:
    kind = "" if isinstance(error, Error) else type(error).__name__
    summary = ": ".join(filter(None, [kind, str(error)]))
    return "\n".join([summary, *getattr(error, "__notes__", [])])
