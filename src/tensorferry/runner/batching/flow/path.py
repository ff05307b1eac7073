"""The path that a pass takes through the model, which is far cheaper to record than its owners."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from tensorferry.runner.batching.flow import escapes
from tensorferry.runner.batching.flow.watcher import READERS, intercepting


def path_of(run: Callable[[], Any]) -> tuple[str, Any]:
    """A digest of the operators that `run` calls, and its result."""
    recorder = _Recorder()
    with intercepting(recorder), escapes.noting(recorder.steps.append):
        result = run()
    return hashlib.sha256(" ".join(recorder.steps).encode()).hexdigest()[:16], result


class _Recorder:
    def __init__(self) -> None:
        self.steps: list[str] = []

    def call_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (name := getattr(function, "__name__", "")) in READERS:
            self.steps.append(name)
        return function(*args, **kwargs)

    def call_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.steps.append(operator.name())
        return operator(*args, **kwargs)
