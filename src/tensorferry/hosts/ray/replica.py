"""One replica of a model. Ray fills its batches, and one thread runs all of the handler's code."""

from __future__ import annotations

import asyncio
import functools
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn, TypeVar

from ray import serve

from tensorferry.errors import Error
from tensorferry.hosts.ray import archives, calls
from tensorferry.hosts.ray.calls import Call, Failure, Model, Response
from tensorferry.hosts.torchserve import log

if TYPE_CHECKING:
    from tensorferry.hosts.ray.worker import Worker

_T = TypeVar("_T")
_LAST_REPLIES_S = 1.0  # time for the last replies to be sent before the process exits


class Job:
    """A call in a replica. The handler's thread sends responses, and the event loop awaits them."""

    def __init__(self, call: Call) -> None:
        self.call, self.id = call, str(uuid.uuid4())
        self.has_left = False
        self.answered_at = 0.0
        self.responses: asyncio.Queue[Response | Failure] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def send(self, response: Response | Failure) -> None:
        self.answered_at = time.monotonic()
        if not self.has_left:
            self._loop.call_soon_threadsafe(self.responses.put_nowait, response)


class Replica:
    async def __init__(self, model: Model) -> None:  # type: ignore[misc]
        self._model, self._thread = model, ThreadPoolExecutor(1, initializer=_set_event_loop)
        self._run_batch.set_max_batch_size(model.batch_size)
        self._run_batch.set_batch_wait_timeout_s(model.batch_delay)
        try:
            load = await self._on_thread(self._prepare)
            loading = self._on_thread(load)
            if not (await asyncio.wait([loading], timeout=model.startup_timeout))[0]:
                raise Error(
                    f"loading took longer than its startupTimeout of {model.startup_timeout:g} s"
                )
            self._worker = loading.result()
        except Exception as cause:
            log.write("the model failed to load", cause)
            text = cause if isinstance(cause, Error) else f"{type(cause).__name__}: {cause}"
            what = f'model "{model.name}" (version {model.version})'
            raise Error(f"{what} failed to load: {text}") from None

    async def run(self, call: Call) -> AsyncIterator[Response | Failure]:
        if call.version not in ("", self._model.version):
            yield calls.no_worker(call, "its replicas are being updated")
            return
        job = Job(call)
        queued = asyncio.ensure_future(self._run_batch(job))
        try:
            while isinstance(response := await job.responses.get(), Response):
                if response.is_final:
                    break
                yield response
            yield response
        finally:
            job.has_left = True
            queued.cancel()  # which takes it out of the queue, if it is still there

    @serve.batch  # type: ignore[untyped-decorator]
    async def _run_batch(self, jobs: list[Job]) -> list[None]:
        started, running = time.monotonic(), self._on_thread(lambda: self._predict(jobs))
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

    def _prepare(self) -> Callable[[], Worker]:
        """The slow steps that do not count towards the startupTimeout."""
        from tensorferry.hosts.ray.worker import Worker  # only a replica needs torch

        return functools.partial(Worker, self._model, archives.unpacked(self._model.checksum))

    def _predict(self, jobs: list[Job]) -> None:
        try:
            self._worker.predict(jobs)
        except BaseException as cause:  # such as sys.exit in a handler
            _exit_replica("the handler raised an exception that TorchServe does not catch", cause)
        if self._worker.has_lost_device:
            time.sleep(_LAST_REPLIES_S)
            _exit_replica("the device has failed")


def _set_event_loop() -> None:
    """A handler may call `get_event_loop`, which works on a TorchServe worker's main thread."""
    asyncio.set_event_loop(asyncio.new_event_loop())


def _exit_replica(why: str, cause: BaseException | None = None) -> NoReturn:
    log.write(f"{why}; this replica ends, and Ray starts another", cause)
    os._exit(1)
