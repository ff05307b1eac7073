"""One replica of a model. Ray fills its batches, and one thread runs all of the handler's code."""

from __future__ import annotations

import asyncio
import functools
import os
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn, TypeVar

import ray
from ray import serve

from tensorferry.engines.ray import archives
from tensorferry.errors import Error
from tensorferry.protocol import calls, ids
from tensorferry.protocol.calls import Call, Failure, Model, Response
from tensorferry.worker import log
from tensorferry.worker.jobs import Job as BaseJob

if TYPE_CHECKING:
    from tensorferry.worker.exchange import Exchange
    from tensorferry.worker.service import Service

_T = TypeVar("_T")
_LAST_REPLIES_S = 1.0  # time for the last replies to be sent before the process exits
_NO_SHARING = "the server runs on Ray, which may take a call to any node"


class Job(BaseJob):
    """A call in a replica. The handler's thread sends responses, and the event loop awaits them.

    Ray buffers all that a caller has not read, so a stream may take only `limit` bytes in all.
    """

    def __init__(self, call: Call, limit: int) -> None:
        self.id = call.origin.id if call.origin else ids.new()
        self.encoding = call.encoding
        self.body = memoryview(bytearray().join(call.body))
        self.headers = call.headers
        self.query = call.query
        self.is_over = False
        self.answered_at = 0.0
        self.responses: asyncio.Queue[Response | Failure] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._limit = limit
        self._streamed = 0

    def has_left(self) -> bool:
        return self.is_over

    def count(self, exchange: Exchange) -> None:
        from tensorferry.worker import reporting  # only a replica needs torch

        if exchange.request.error is not None:
            log.failure(self.id, *reporting.failure_of(exchange))

    def send(self, response: Response | Failure) -> None:
        self.answered_at = time.monotonic()
        if isinstance(response, Response) and not response.is_final:
            self._streamed += max(len(response.body), calls.LEAST_RESPONSE_BYTES)
            if self._streamed > self._limit:
                response = calls.too_large("response", self._limit)
        if not self.is_over:
            self.is_over = isinstance(response, Failure)
            self._loop.call_soon_threadsafe(self.responses.put_nowait, response)


class Replica:
    async def __init__(self, model: Model) -> None:  # type: ignore[misc]
        self._model = model
        self._thread = ThreadPoolExecutor(1, initializer=_set_event_loop)
        self._run_batch.set_max_batch_size(model.batch_size)
        self._run_batch.set_batch_wait_timeout_s(model.batch_delay)
        try:
            load = await self._on_thread(self._prepare)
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

    async def run(self, call: Call) -> AsyncIterator[Response | Failure]:
        if call.version not in ("", self._model.version):
            yield calls.no_worker(call.model, "its replicas are being updated")
            return
        job = Job(call, self._model.limits.large_response)
        queued = asyncio.ensure_future(self._run_batch(job))
        try:
            while isinstance(response := await job.responses.get(), Response):
                if response.is_final:
                    break
                yield response
            yield response
        finally:
            job.is_over = True
            queued.cancel()  # which takes it out of the queue, if it is still there

    @serve.batch  # type: ignore[untyped-decorator]
    async def _run_batch(self, jobs: list[Job]) -> list[None]:
        started = time.monotonic()
        running = self._on_thread(lambda: self._predict(jobs))
        while not running.done():
            # As on TorchServe, each response of a stream restarts the timeout.
            latest = max(started, *(job.answered_at for job in jobs))
            if (left := latest + self._model.response_timeout - time.monotonic()) <= 0:
                _exit_replica(
                    f"a call ran past the responseTimeout of {self._model.response_timeout:g} s"
                )
            await asyncio.wait([running], timeout=left)
        return [None] * len(jobs)

    def _on_thread(self, function: Callable[[], _T]) -> asyncio.Future[_T]:
        """Always the same thread, as torch's current device and grad mode are thread-local."""
        return asyncio.wrap_future(self._thread.submit(function))

    def _prepare(self) -> Callable[[], Service]:
        """The slow steps that do not count towards the startupTimeout."""
        from tensorferry.worker.service import Service  # only a replica needs torch

        folder = archives.unpacked(self._model.checksum)
        gpu_id = 0 if ray.get_gpu_ids() else None  # Ray shows a replica only its own GPU
        return functools.partial(Service, self._model, folder, gpu_id, _NO_SHARING)

    def _predict(self, jobs: list[Job]) -> None:
        try:
            with self._service.mode():
                self._service.predict(jobs)
        except BaseException as cause:  # such as sys.exit in a handler
            _exit_replica("the handler raised an exception that TorchServe does not catch", cause)
        if self._service.host.has_lost_device:
            time.sleep(_LAST_REPLIES_S)
            _exit_replica("the device has failed")


def _set_event_loop() -> None:
    """A handler may call `get_event_loop`, which works on a TorchServe worker's main thread."""
    asyncio.set_event_loop(asyncio.new_event_loop())


def _exit_replica(why: str, cause: BaseException | None = None) -> NoReturn:
    log.write(f"{why}; this replica ends, and Ray starts another", cause)
    os._exit(1)
