"""A runner that notes when each hook ran for each request, for a server that makes traces.

It is a class of its own, so that a server which makes none pays nothing for it.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tensorferry.runner import streaming
from tensorferry.runner.batching.batcher import Group
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Request, Values


class TimingRunner(Runner):
    _in_pass: Sequence[Request] = ()  # those for which `forward` is called next

    def forward(self, value: Any) -> Any:
        requests = self._in_pass
        self._in_pass = ()
        with _step("forward", requests):
            return super().forward(value)

    def _input_for(self, request: Request, *, may_repeat: bool = False) -> Any:
        with _step("prepare", [request] if "prepare" in self.own_hooks else []):
            value = super()._input_for(request, may_repeat=may_repeat)
        self._in_pass = [request] if request.wants_stream else ()
        return value

    def _complete(self, request: Request, *share: Any, **how: Any) -> None:
        self._in_pass = [request]
        try:
            super()._complete(request, *share, **how)
        finally:
            self._in_pass = ()

    def _run_joined(self, group: Group) -> list[Any] | None:
        self._in_pass = group.requests
        try:
            return super()._run_joined(group)
        finally:
            self._in_pass = ()

    def _replies_from(self, request: Request, values: Iterator[Any]) -> Values:
        step = functools.partial(_step, "forward", [request])
        return super()._replies_from(request, streaming.stepping_in(step, values))

    def _finish(self, request: Request, output: Any) -> Any:
        with _step("finish", [request] if "finish" in self.own_hooks else []):
            return super()._finish(request, output)


@contextlib.contextmanager
def _step(name: str, requests: Sequence[Request]) -> Iterator[None]:
    """A step that repeats, as in a stream, lasts from its first start to its last end."""
    started = time.monotonic()
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        ended = time.monotonic()
        for request in requests:
            first = request.steps[name][0] if name in request.steps else started
            request.steps = {**request.steps, name: (first, ended, has_failed)}
