"""`map`: many calls, a few at a time, with their results in order."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sized,
)
from typing import Any, Union

from tensorferry.client.call import Call
from tensorferry.client.grpc.rpcs import check_request_size
from tensorferry.client.runtimes import Asyncio, Runtime
from tensorferry.errors import Error, add_note
from tensorferry.packages import is_installed, missing
from tensorferry.wire.encoder import Message

Values = Union[Iterable[Any], AsyncIterable[Any]]
Predict = Callable[[Call, Message], Awaitable[Any]]


async def in_order(
    runtime: Runtime,
    new_call: Callable[[], Call],
    predict: Predict,
    values: Values,
    *,
    in_flight: int,
    return_errors: bool,
    progress: bool,
) -> AsyncGenerator[Any, None]:
    waiting: collections.deque[tuple[Call, Any]] = collections.deque()  # with their futures
    source = _Source(values, isinstance(runtime, Asyncio))
    index = 0
    try:
        with _progress_bar(values, shown=progress) as advance:
            while waiting or not source.has_ended:
                first = waiting[0][1] if waiting else None
                has_room = len(waiting) < in_flight and not source.has_ended
                if has_room and not (first and first.done()):
                    if request := await source.next_before(first):
                        call = new_call()
                        work = functools.partial(_try, predict, call, request)
                        waiting.append((call, runtime.start(work)))
                    continue
                result = await runtime.result_of(first)
                waiting.popleft()  # only now, so that Ctrl-C cancels this call too
                if isinstance(result, Error):
                    add_note(result, f"It is the error of item {index}.")
                    if not return_errors:
                        raise result
                index += 1
                advance()
                yield result
        if source.fault:
            raise source.fault
    finally:
        for call, future in waiting:
            call.cancel()
            future.cancel()
        if source.reading:
            source.reading.cancel()


class _Source:
    """The caller's iterable. If it raises, the error is kept until earlier results are yielded."""

    def __init__(self, values: Any, is_async: bool) -> None:
        is_async = is_async and isinstance(values, AsyncIterable)
        self._items: Iterator[Any] | AsyncIterator[Any] = (
            values.__aiter__() if is_async else iter(values)
        )
        self.reading: asyncio.Task[Message | Error | None] | None = None
        self.has_ended = False
        self.fault: Exception | None = None

    async def next_before(self, result: Any) -> Message | Error | None:
        """The next request. None at the end, or if `result` is first: the source may need it."""
        if isinstance(self._items, Iterator):
            return await self._next()
        self.reading = self.reading or asyncio.create_task(self._next())
        await asyncio.wait(filter(None, [self.reading, result]), return_when="FIRST_COMPLETED")
        if not self.reading.done():
            return None
        request = self.reading.result()
        self.reading = None
        return request

    async def _next(self) -> Message | Error | None:
        try:
            items = self._items
            return _snapshot(
                next(items) if isinstance(items, Iterator) else await items.__anext__()
            )
        except Exception as stop:
            self.has_ended = True
            self.fault = None if isinstance(stop, (StopIteration, StopAsyncIteration)) else stop
            return None


def _snapshot(value: Any) -> Message | Error:
    """Copy the value, because the source may reuse its memory for the next item."""
    try:
        request = Message(value)
        check_request_size(request.data_size)
    except Error as error:
        return error
    request.detach()
    return request


async def _try(predict: Predict, call: Call, request: Message | Error) -> Any:
    if isinstance(request, Error):
        call.failed(request)
        return request
    try:
        return await predict(call, request)
    except Error as error:
        return error


@contextlib.contextmanager
def _progress_bar(values: Values, *, shown: bool) -> Iterator[Callable[[], None]]:
    if not shown:
        yield lambda: None
        return
    if not is_installed("rich"):
        raise missing("rich", "progress=True", "pip install rich")
    from rich import console, progress

    total = None
    with contextlib.suppress(TypeError):  # a DataLoader over a stream has no length after all
        total = len(values) if isinstance(values, Sized) else None
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    on_stderr = console.Console(stderr=True)
    with progress.Progress(*columns, console=on_stderr, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task("", total=total))
