"""One call, and what a transport has to do for it."""

from __future__ import annotations

import math
import secrets
import time
from typing import Any

from tensorferry.errors import Timeout, quoted
from tensorferry.protocol import clocks

TIMING_TAG = secrets.token_hex(8)

_FOR_EVER_S = 10**8  # gRPC overflows on longer ones, and times out at once


class Call:
    """What all tries of one call have in common."""

    def __init__(
        self,
        model: str,
        version: str | None,
        timeout: float | None,
        timing: dict[str, float] | None = None,
    ) -> None:
        if not isinstance(model, str):
            raise TypeError(f"expected the model's name first, got {type(model).__name__}")
        if timeout is not None and not isinstance(timeout, (int, float)):
            raise TypeError(f"expected timeout to be seconds or None, got {quoted(timeout)}")
        if timing is not None and not isinstance(timing, dict):
            raise TypeError(f"expected timing to be a dict to fill, got {quoted(timing)}")
        self.model, self.version = model, str(version or "")
        self.timeout = None if timeout is None or timeout > _FOR_EVER_S else timeout
        self.timing = timing
        self.is_cancelled = False
        self.on_cancel: Any = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self.started = time.monotonic()
        self.deadline = math.inf if self.timeout is None else self.started + self.timeout

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def timed_out(self) -> Timeout:
        within = "in time" if self.timeout is None else f"within {self.timeout:g} s"
        return Timeout(
            f"model {quoted(self.model)} gave no answer {within}; raise timeout=, "
            "or look in the server's log for a model that fails to load"
        )

    def without_timing(self, reply: memoryview) -> memoryview:
        """If the worker has put its timing after the reply, move that into `timing`."""
        if self.timing is None or len(reply) < clocks.TIMING.size:
            return reply
        tag, *seconds = clocks.TIMING.unpack(reply[-clocks.TIMING.size :])
        if tag != TIMING_TAG.encode():
            return reply
        for stage, spent in zip(clocks.STAGES, seconds):
            self.timing[stage] = self.timing.get(stage, 0.0) + spent
        return reply[: -clocks.TIMING.size]
