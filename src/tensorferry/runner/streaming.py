"""Turns the values of a `forward` that is a generator into replies."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from tensorferry.errors import TooLarge
from tensorferry.runner.devices import Transfer
from tensorferry.runner.request import Request, Values
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import Message

_MAX_LISTED = 10_000


def replies(
    request: Request, values: Iterator[Any], finish: Callable[[Any], Any], transfer: Transfer
) -> Values:
    """Yield a reply for each value, on the host. A reply is valid until the next is requested."""
    try:
        for value in values:
            reply = request.message_for(finish(value))
            transfer.to_host(reply, snapshot=False)
            transfer.wait()
            yield reply
    finally:
        if isinstance(values, Generator):
            values.close()


def stepping_in(
    mode: Callable[[], contextlib.AbstractContextManager[object]], values: Iterator[Any]
) -> Iterator[Any]:
    """A generator has not run yet when it is returned, so each of its steps enters the mode."""
    end = object()
    try:
        while True:
            with mode():
                value = next(values, end)
            if value is end:
                return
            yield value
    finally:
        if isinstance(values, Generator):
            values.close()


def settle_as_list(request: Request, values: Values) -> None:
    """Collect all the values into one reply, for a caller that does not stream."""
    listed: list[Any] = []
    size = 0
    with contextlib.closing(values):
        for value in itertools.islice(values, request.max_values):
            size += value.size
            if size > request.limit.size or len(listed) == _MAX_LISTED:
                advice = (
                    request.limit.advice
                    if size > request.limit.size
                    else f"{_MAX_LISTED:,} of them"
                )
                raise TooLarge(
                    f"the model yields more values than one reply holds ({advice}); "
                    "take them one by one with client.stream"
                )
            listed.append(decode(value.to_bytes()))
            if request.is_late():
                request.abandon()
                return
    whole = Message(listed)
    request.check_size(whole.size)
    request.settle(whole)
