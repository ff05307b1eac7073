"""`map`: many calls, a few at a time, with their results in order."""

import collections
import contextlib
import functools
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sized,
)
from typing import Any

from tensorferry.client import calls
from tensorferry.client.transports import Transport
from tensorferry.errors import Error
from tensorferry.wire.encoder import Message

Values = Iterable[Any] | AsyncIterable[Any]
Predict = Callable[[Message], Awaitable[Any]]


async def in_order(
    transport: Transport,
    predict: Predict,
    values: Values,
    *,
    in_flight: int,
    return_errors: bool,
    progress: bool,
) -> AsyncGenerator[Any, None]:
    waiting: collections.deque[Any] = collections.deque()
    source, source_fault, exhausted, index = _each(values), None, False, 0
    try:
        with _progress_bar(values, shown=progress) as advance:
            while waiting or not exhausted:
                if (
                    not exhausted
                    and len(waiting) < in_flight
                    and not (waiting and waiting[0].done())
                ):
                    try:
                        request = _snapshot(await anext(source))
                    except Exception as stop:  # the results so far come first
                        exhausted = True
                        source_fault = None if isinstance(stop, StopAsyncIteration) else stop
                    else:
                        waiting.append(transport.start(functools.partial(_try, predict, request)))
                    continue
                result = await transport.result_of(waiting.popleft())
                if isinstance(result, Error):
                    result.add_note(f"It is the error of item {index}.")
                    if not return_errors:
                        raise result
                index += 1
                advance()
                yield result
        if source_fault:
            raise source_fault
    finally:
        for future in waiting:
            future.cancel()
        await source.aclose()


async def _each(values: Values) -> AsyncGenerator[Any, None]:
    if isinstance(values, AsyncIterable):
        async for value in values:
            yield value
    else:
        for value in values:
            yield value


def _snapshot(value: Any) -> Message | Error:
    """The source may write its next item over this one."""
    try:
        request = calls.message_of(value)
    except Error as error:
        return error
    request.detach()
    return request


async def _try(predict: Predict, request: Message | Error) -> Any:
    try:
        return request if isinstance(request, Error) else await predict(request)
    except Error as error:
        return error


@contextlib.contextmanager
def _progress_bar(values: Values, *, shown: bool) -> Iterator[Callable[[], None]]:
    if not shown:
        yield lambda: None
        return
    from rich import console, progress

    total = None
    with contextlib.suppress(TypeError):  # a DataLoader over a stream has no length after all
        total = len(values) if isinstance(values, Sized) else None
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    on_stderr = console.Console(stderr=True)
    with progress.Progress(*columns, console=on_stderr, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task("", total=total))
