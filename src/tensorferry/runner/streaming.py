"""A `forward` that is a generator."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from tensorferry.errors import TooLarge
from tensorferry.runner.devices import Transfer
from tensorferry.runner.request import Job, Values
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import Message

_MAX_LISTED = 10_000
_REHEARSED = 16


def replies(
    job: Job, values: Iterator[Any], finish: Callable[[Any, Any], Any], transfer: Transfer
) -> Values:
    """Each value, finished and on the host. It is valid until the next is asked for."""
    try:
        for value in values:
            reply = job.message_for(finish(value, job.value))
            transfer.to_host(reply, snapshot=False)
            transfer.wait()
            yield reply
    finally:
        if isinstance(values, Generator):
            values.close()


def settle(job: Job, values: Values) -> None:
    """A caller that does not stream gets a list. Warmup keeps the values, to take only a few."""
    if job.options.values:
        job.settle(values)
        return
    listed: list[Any] = []
    size = 0
    with contextlib.closing(values):
        for value in values:
            size += value.size
            if size > job.limit.size or len(listed) == _MAX_LISTED:
                advice = job.limit.advice if size > job.limit.size else f"{_MAX_LISTED:,} of them"
                raise TooLarge(
                    f"the model yields more values than one reply holds ({advice}); "
                    "take them one by one with client.stream"
                )
            listed.append(decode(value.to_bytes()))
            if job.is_late():
                job.abandon()
                return
    whole = Message(listed)
    job.check_size(whole.size)
    job.settle(whole)


def rehearse(jobs: Sequence[Job]) -> None:
    """Warmup takes only the first values of a stream, which may be endless."""
    for job in jobs:
        if isinstance(values := job.output, Generator):
            with job.during("forward"), contextlib.closing(values):
                list(itertools.islice(values, _REHEARSED))
