"""A worker of the native server: receive a batch, run it, and send its responses.

Between batches, it steps its open streams.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import mmap
import os
import re
import socket
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error
from tensorferry.protocol import calls, link
from tensorferry.protocol.calls import Limits, Model
from tensorferry.protocol.segments import Reference, can_attach
from tensorferry.worker import log, reporting
from tensorferry.worker.gpus import gpu_for, has_failed
from tensorferry.worker.link import PAUSE_S, Link, LinkedJob
from tensorferry.worker.pipelines import Callees
from tensorferry.worker.service import Service
from tensorferry.worker.streams import Streams

_NEXT_BATCH_S = 0.001  # for the front to send a call that waits, so that it goes before a step


class Worker:
    _streams: Streams | None = None  # a handler with an entry point of its own has none

    def __init__(self, front: socket.socket, page: mmap.mmap) -> None:
        self._link = Link(front, page, self._check_device)
        self._threads = 0

    def serve(self) -> None:
        """Returns if the model fails to load, or when the front hangs up."""
        with contextlib.suppress(ConnectionError):
            if self._load(**self._link.receive()[1]):
                gc.freeze()  # so that a collection does not hold up calls
                with self._service.mode():
                    self._serve()

    def _serve(self) -> None:
        front = self._link
        streams = self._streams
        while True:
            kind, *parts = front.receive()
            if kind == link.BATCHES:
                self._take_batches(*parts)
            elif kind == link.RELEASE:
                front.take_back(*parts)
            else:
                self._set_threads(*parts)
            if streams and streams.count:
                self._step_until_a_message(streams)

    def _take_batches(self, released: list[int], batches: list[dict[int, Any]]) -> None:
        streams = self._streams
        page = self._link.page
        if released:
            self._link.take_back(released)
        for batch in batches:
            if streams and streams.count:
                streams.make_way()
            if self._service.host.has_lost_device:  # the front gives the rest to another worker
                self._finish(is_free=False)
                return
            page[link.BEGUN] = (page[link.BEGUN] + 1) % 256
            self._run(batch)
            if streams and streams.count:
                streams.make_room(len(batch))
            elif streams:
                streams.knows_handler = False
            self._finish(is_free=batch is batches[-1])

    def _step_until_a_message(self, streams: Streams) -> None:
        """Take a step even if a call waits, unless a new stream has just had its first."""
        wait = _NEXT_BATCH_S
        if not streams.has_just_begun:
            wait = self._step(streams)
        streams.has_just_begun = False
        while streams.count and not self._link.has_message(wait):
            wait = self._step(streams)

    def _step(self, streams: Streams) -> float:
        """Returns how long there is nothing more to do."""
        has_stepped = streams.step()
        if self._link.ended:
            self._finish(is_free=False)
        return 0 if has_stepped else PAUSE_S

    def _finish(self, *, is_free: bool) -> None:
        if has_lost_device := self._service.host.has_lost_device:
            log.write("the device has failed, so another worker replaces this one")
        self._link.finish(is_free, has_lost_device)

    def _run(self, batch: dict[int, Any]) -> None:
        jobs = []
        messages = []
        for slot, about in batch.items():
            job = LinkedJob(self._link, slot, about)
            if type(about[0]) is bytes:
                job.body = memoryview(bytearray(about[0]))
            elif not self._link.attach(job, about[0]):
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
            if not job.is_answered and not job.is_stream:
                job.send(calls.from_handler("Prediction failed", 503))

    def _check_device(self) -> None:
        """A TensorHandler has checked for itself."""
        if not self._service.host.is_used and has_failed(self._gpu_id):
            self._service.host.device_failed()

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
        self._link.shares = segment is not None and can_attach(Reference(*segment))
        try:
            for name in [name for name in os.environ if re.fullmatch(hidden_variables, name)]:
                del os.environ[name]
            importlib.invalidate_caches()  # packages may have been installed since the fork
            self._threads = torch.get_num_threads()
            self._set_threads(threads)
            reporting.collect_metrics(lambda: self._link.metrics)
            served = Model(**{**model, "limits": Limits(*model["limits"])})
            gpu_id = self._gpu_id = gpu_for(*gpus)
            callees = Callees(self._link, served.limits.large_response)
            self._service = Service(
                served,
                Path(folder),
                gpu_id,
                no_sharing,
                notes_steps=notes_steps,
                call_model=callees.call,
            )
            if (host := self._service.host).runs_batches:
                self._streams = Streams(host.runner, self._link.hold_on)
                host.take_stream = self._streams.add
        except BaseException as cause:
            log.write("the model failed to load", cause)
            self._link.send(link.LOAD_FAILED, _described(cause))
            return False
        self._link.send(link.READY, self._facts(gpu_id))
        return True

    def _facts(self, gpu_id: int | None) -> dict[str, Any]:
        has_gpu = gpu_id is not None and torch.cuda.is_available()
        facts = {"shares": self._link.shares, "device": f"cuda:{gpu_id}" if has_gpu else "cpu"}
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


def _described(error: BaseException) -> str:
    kind = "" if isinstance(error, Error) else type(error).__name__
    summary = ": ".join(filter(None, [kind, str(error)]))
    return "\n".join([summary, *getattr(error, "__notes__", [])])
