"""Adds up calls as they end. Only their latencies are kept one by one."""

from __future__ import annotations

import array
import collections
import re
from collections.abc import Mapping

import numpy as np

from tensorferry.bench.results import PARTS, Cause
from tensorferry.errors import printable, with_flags
from tensorferry.protocol.clocks import STAGES

_MAX_CAUSES = 20
_MAX_MESSAGE_CHARS = 600
_OTHERS = "other", "errors of other kinds"
_CALLS_FOR_TREND = 20
_GROWTH_SHARE = 0.02  # of the time that passes


class Tally:
    """Not thread-safe: the caller holds a lock."""

    def __init__(self) -> None:
        self.latencies = array.array("d")
        self.errors = 0
        self.batch_sizes: collections.Counter[int] = collections.Counter()
        self.paths: collections.Counter[str] = collections.Counter()
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._causes: dict[tuple[str, str], Cause] = {}

    def add(self, latency: float, late: float, timing: Mapping[str, float]) -> None:
        """`timing` is the client's. `late` is the part of `latency` before the call was made."""
        self.latencies.append(latency)
        self._seconds["late"] += late
        rest = latency - late
        for part in ("retries", "queue", *STAGES):
            spent = timing.get(part, 0.0)
            self._seconds[part] += spent
            rest -= spent
        self._seconds["transfer" if "forward" in timing else "unknown"] += rest
        if "batch_size" in timing:
            self.batch_sizes[int(timing["batch_size"])] += 1
        path = "direct" if timing["direct"] else "grpc"
        self.paths[f"{path}+shm" if timing["shared_memory"] else path] += 1

    def add_error(self, error: Exception) -> None:
        self.errors += 1
        name, message = type(error).__name__, str(error)[:_MAX_MESSAGE_CHARS]
        key = name, re.sub(r"\d+", "", message)  # numbers differ from call to call
        if key not in self._causes and len(self._causes) >= _MAX_CAUSES:
            key = name, message = _OTHERS
        cause = self._causes.get(key) or Cause(name, printable(with_flags(message)), 0)
        self._causes[key] = cause._replace(calls=cause.calls + 1)

    def causes(self) -> list[Cause]:
        return sorted(self._causes.values(), key=lambda cause: -cause.calls)

    def latency_ms(self) -> dict[str, float]:
        if not self.latencies:
            return {}
        ms = np.array(self.latencies) * 1000
        # No interpolation, so that the p99 of a short run is its slowest call.
        p50, p90, p99 = map(float, np.percentile(ms, [50, 90, 99], method="inverted_cdf"))
        return {
            "p50": p50,
            "p90": p90,
            "p99": p99,
            "mean": float(ms.mean()),
            "max": float(ms.max()),
        }

    def has_growing_backlog(self, seconds: float) -> bool:
        """Whether the latency rose steadily over a run of this length.

        The fastest call of each quarter shows the backlog then, and one slow call cannot distort
        it. The first quarter is left out, as even a queue that levels off has to grow from empty.
        """
        if len(self.latencies) < _CALLS_FOR_TREND:
            return False
        fastest = [quarter.min() for quarter in np.array_split(np.array(self.latencies), 4)]
        return bool(np.diff(fastest[1:]).min() > _GROWTH_SHARE * seconds / 4)

    def parts_ms(self) -> dict[str, float]:
        calls = len(self.latencies)
        return {part: 1000 * spent / calls for part, spent in self._seconds.items() if spent > 0}
