"""Which of the results to recommend."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from tensorferry.bench.results import Result

_NOISE = 0.05  # a smaller gain is not worth a worker's memory, or a larger batch's wait


def best(results: Sequence[Result], budget_ms: float) -> Result | None:
    """The fastest result within the budget, or one nearly as fast with cheaper settings.

    A load that was measured more than once has to have met the budget each time.
    """
    speeds = {}
    for index, result in enumerate(results):
        runs = repeats_of(result, results)
        if runs and result is runs[-1] and all(run.meets(budget_ms) for run in runs):
            speeds[index] = statistics.mean(run.calls_per_second for run in runs)
    within_budget = [results[index] for index in speeds]
    speeds = {
        i: speed for i, speed in speeds.items() if not _is_oversized(results[i], within_budget)
    }
    enough = (1 - _NOISE) * max(speeds.values(), default=0)
    close = [index for index, speed in speeds.items() if speed >= enough]
    if not close:
        return None
    return results[min(close, key=lambda index: (results[index].settings or (), -speeds[index]))]


def _is_oversized(result: Result, others: Sequence[Result]) -> bool:
    """Whether every batch would have fitted a smaller batch size, so that any gain is noise.

    The smaller size has to have met the budget under the same load, unless no batch formed at all.
    """
    if result.settings is None or not result.batch_sizes:
        return False
    workers, size = result.settings
    largest = max(result.batch_sizes)
    tried = (o.settings for o in others if o.settings and (o.load == result.load or largest == 1))
    return any(count == workers and largest <= n < size for count, n in tried)


def repeats_of(result: Result, results: Sequence[Result]) -> list[Result]:
    same = result.settings, result.load
    return [
        other for other in results if (other.settings, other.load) == same and other.is_complete
    ]
