"""What a `TensorHandler` asks of the host that it runs in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from tensorferry.runner.core import Runner
from tensorferry.runner.request import Events
from tensorferry.worker.exchange import Exchange

ENTRY_POINTS = ("handle", "preprocess", "inference", "postprocess")  # TorchServe's own


class Host(Events, Protocol):
    """`context` is TorchServe's context object, which the other hosts imitate."""

    runner: Runner

    def start(self) -> None:
        """Called once the runner is ready to take requests."""

    def receive(self, data: Sequence[dict[str, Any]], context: Any) -> Sequence[Exchange]:
        """Read each request of a batch."""

    def reply(self, exchanges: Sequence[Any], context: Any) -> list[bytes]:
        """Write each request's output or error."""
