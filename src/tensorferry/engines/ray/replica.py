"""One replica of a model. The fronts fill its batches, and one thread runs the handler's code."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import math
import os
import queue
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn, TypeVar

import ray

from tensorferry.engines.ray import archives, children, ray_internals
from tensorferry.engines.ray.settings import NO_SHARING
from tensorferry.engines.ray.table import Place
from tensorferry.errors import Error
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Model
from tensorferry.worker import log

if TYPE_CHECKING:  # only a replica needs torch, and not whoever builds the application
    from tensorferry.engines.ray.inbox import LinkJob
    from tensorferry.worker.service import Service

_T = TypeVar("_T")
_LAST_REPLIES_S = 1.0  # time for the last replies to be sent before the process exits
_CHECK_S = 0.5


class Replica:
    """`source` is the archive's path on the head node, if it has one there."""

    _started_at = math.inf  # of the batch that is running

    async def __init__(self, model: Model, source: str, is_local: bool) -> None:  # type: ignore[misc]
        from tensorferry.engines.ray.inbox import Inbox

        if is_local:
            ray_internals.keep_replica_on_loopback()
        children.end_with_this_process()
        self._model = model
        self._gpu_id = 0 if ray.get_gpu_ids() else None  # Ray shows a replica only its own GPU
        self._inbox = Inbox()
        self._thread = ThreadPoolExecutor(1, initializer=_set_event_loop)
        try:
            load = await self._on_thread(functools.partial(self._prepare, source))
            loading = self._on_thread(load)
            if not (await asyncio.wait([loading], timeout=model.startup_timeout))[0]:
                raise Error(
                    f"loading took longer than its startupTimeout of {model.startup_timeout:g} s"
                )
            self._service = loading.result()
        except Exception as cause:
            log.write("the model failed to load", cause)
            text = cause if isinstance(cause, Error) else f"{type(cause).__name__}: {cause}"
            what = f'model "{model.name}" (version {model.version})'
            raise Error(f"{what} failed to load: {text}") from None
        self._host = ray.util.get_node_ip_address()
        self._port = await self._inbox.listen(self._host)
        gc.freeze()  # so that a collection does not hold up calls
        self._tasks = self._on_thread(self._work), asyncio.ensure_future(self._watch())

    async def __del__(self) -> None:
        """Ray waits for this before it ends the replica."""
        if hasattr(self, "_tasks"):
            await self._inbox.drain()

    async def place(self) -> Place:
        options = ray_internals.own_options()
        self._inbox.room = options.max_ongoing_requests
        return Place(
            self._host,
            self._port,
            self._inbox.secrets,
            ray.get_runtime_context().get_node_id(),
            self._model.version,
            options.max_ongoing_requests,
            options.follows_load,
            self._service.host.is_used,
        )

    async def stand_in(self, seconds: float) -> None:
        """Ray counts this as a call, when it decides how many replicas to run."""
        await asyncio.sleep(seconds)

    async def _watch(self) -> None:
        timeout = self._model.response_timeout
        while True:
            await asyncio.sleep(_CHECK_S)
            # As on TorchServe, each response of a stream restarts the timeout.
            if time.monotonic() > max(self._started_at, self._inbox.answered_at) + timeout:
                _exit_replica(f"a call ran past the responseTimeout of {timeout:g} s")

    def _on_thread(self, function: Callable[[], _T]) -> asyncio.Future[_T]:
        """Always the same thread, as torch's current device and grad mode are thread-local."""
        return asyncio.wrap_future(self._thread.submit(function))

    def _prepare(self, source: str) -> Callable[[], Service]:
        """The slow steps that do not count towards the startupTimeout."""
        from tensorferry.worker import reporting
        from tensorferry.worker.service import Service

        reporting.collect_metrics(lambda: self._inbox.metrics)
        folder = archives.unpacked(self._model.checksum, source)
        return functools.partial(Service, self._model, folder, self._gpu_id, NO_SHARING)

    def _work(self) -> None:
        try:
            with self._service.mode():
                while not self._service.host.has_lost_device:
                    self._predict(self._next_batch())
        except BaseException as cause:  # such as sys.exit in a handler
            _exit_replica("the handler raised an exception that TorchServe does not catch", cause)
        asyncio.run_coroutine_threadsafe(self._inbox.drain(), self._inbox.loop)
        time.sleep(_LAST_REPLIES_S)
        _exit_replica("the device has failed")

    def _next_batch(self) -> list[LinkJob]:
        jobs = self._inbox.jobs
        batch = [jobs.get()]
        full_at = batch[0].arrived_at + self._model.batch_delay
        with contextlib.suppress(queue.Empty):
            while len(batch) < self._model.batch_size:
                batch.append(jobs.get(timeout=max(full_at - time.monotonic(), 0)))
        return batch

    def _predict(self, batch: list[LinkJob]) -> None:
        self._started_at = time.monotonic()
        try:
            self._service.predict(batch)
        except Exception as cause:  # TorchServe's worker would end, as on an unsendable header
            log.write("the handler's reply could not be sent", cause)
        for job in batch:
            if not job.is_answered:
                job.send(calls.from_handler("Prediction failed", 503))
        if any(job.has_failed for job in batch):
            self._check_device()
        self._started_at = math.inf

    def _check_device(self) -> None:
        """A TensorHandler has checked for itself."""
        from tensorferry.worker.gpus import has_failed

        if not self._service.host.is_used and has_failed(self._gpu_id):
            self._service.host.device_failed()


def _set_event_loop() -> None:
    """A handler may call `get_event_loop`, which works on a TorchServe worker's main thread."""
    asyncio.set_event_loop(asyncio.new_event_loop())


def _exit_replica(why: str, cause: BaseException | None = None) -> NoReturn:
    log.write(f"{why}; this replica ends, and Ray starts another", cause)
    os._exit(1)
