"""The two ways to wait: by blocking the thread, and in asyncio's loop.

The rest of the client is written once, as coroutines. Under `Blocking` they never suspend, so
`run_now` can take one to its end without an event loop.
"""

from __future__ import annotations

import asyncio
import select
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar, Union

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, Any]]


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    coroutine.close()
    raise TypeError("a blocking Client cannot wait for a coroutine; use AsyncClient")


class _ThreadLock:
    """With the interface of asyncio's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.locked = self._lock.locked

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self._lock.release()


class Blocking:
    lock = _ThreadLock

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def look_up(self, host: str) -> list[Any]:
        return socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)

    async def is_ready(self, connection: socket.socket, seconds: float, *, to_write: bool) -> bool:
        """Whether the socket becomes readable, or writable, within `seconds`."""
        poll = select.poll()
        poll.register(connection, select.POLLOUT if to_write else select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    async def run_blocking(self, function: Callable[[], T]) -> T:
        return function()

    def start(self, work: Work) -> Any:
        """Run the work in a new thread, and return its future."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(run_now(work()))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run).start()
        return future

    async def result_of(self, future: Any) -> Any:
        return future.result()


class Asyncio:
    lock = asyncio.Lock

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def look_up(self, host: str) -> list[Any]:
        return await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)

    async def is_ready(self, connection: socket.socket, seconds: float, *, to_write: bool) -> bool:
        loop = asyncio.get_running_loop()
        fd = connection.fileno()
        outcome: asyncio.Future[bool] = loop.create_future()

        def settle(is_ready: bool) -> None:
            if not outcome.done():
                outcome.set_result(is_ready)

        (loop.add_writer if to_write else loop.add_reader)(fd, settle, True)
        timer = loop.call_later(seconds, settle, False)
        try:
            return await outcome
        finally:
            timer.cancel()
            (loop.remove_writer if to_write else loop.remove_reader)(fd)

    async def run_blocking(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    def start(self, work: Work) -> Any:
        return asyncio.create_task(work())

    async def result_of(self, future: Any) -> Any:
        return await future


Runtime = Union[Blocking, Asyncio]
