"""What the figures mean: when not to trust them, and what meets the budget."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterator

from tensorferry.bench import choice
from tensorferry.bench.report.contents import Report
from tensorferry.bench.results import Result, counted, figure

_FULL_CORE = 0.8  # Python's threads share one core, and do not get quite all of it
_LARGE_SHARE = 0.2
_LATE_SHARE = 0.25
_BUSY_LOAD = 2  # for each core. A run of bench just before leaves less than this
_CALLS_FOR_P99 = 100
_MAX_LABELS = 4


def bottleneck(result: Result) -> str | None:
    """How bench itself limited the results, if it did: "cpu", "callers" or "timing"."""
    if result.own_cores >= _FULL_CORE:
        return "cpu"
    parts, mean = result.parts_ms, result.latency_ms.get("mean", 0)
    if (late := parts.get("late", 0)) <= _LATE_SHARE * mean:
        return None
    if result.held_back < _LATE_SHARE * result.calls:
        return "timing"
    # More callers would only lengthen a queue that the server has already.
    has_no_queue = "forward" in parts and parts.get("queue", 0) < _LATE_SHARE * (mean - late)
    return "callers" if has_no_queue else None


def notes(report: Report) -> list[str]:
    found = [*(report.workload.notes if report.workload else ()), *_warnings(report), *report.notes]
    if report.was_interrupted:
        cut = [result for result in report.results if not result.is_complete]
        when = f" after {figure(cut[0].seconds)} s at {cut[0].label}" if cut else ""
        found.append(f"interrupted{when}" + ("" if report.results else " before any measurement"))
    return found


def verdict(report: Report) -> list[str]:
    """The recommendation. Empty without --p99."""
    budget, best, archive = report.options.p99, report.best, report.options.archive
    if budget is None or not report.results:
        return []
    if best is None:
        return [f"Nothing that was tried meets a p99 of {budget:g} ms. {_nearest(report)}"]
    lines = [
        f"Best within a p99 of {budget:g} ms: {best.label}, with "
        f"{figure(best.calls_per_second)} calls/s and a p99 of {figure(best.latency_ms['p99'])} ms."
    ]
    if archive and best.settings:
        if len(choice.repeats_of(best, report.results)) == 1:
            lines[0] += " It was measured only once."
        path = shlex.quote(str(archive))
        flags = (
            best.settings.flags + " --install-requirements" * report.options.install_requirements
        )
        lines += [f"  tensorferry {how} {path} {flags}" for how in ("serve", "deploy")]
    return lines


def _nearest(report: Report) -> str:
    answered = [result for result in report.results if result.calls and result.is_complete]
    if not answered:
        return "No measurement ended with answers."
    clean = [r for r in answered if all(run.meets(float("inf")) for run in _runs(r, report))]
    if not clean:
        return "Each had errors or calls with no answer, or fell behind its rate."
    worst_runs = (max(_runs(result, report), key=_p99) for result in clean)
    nearest = min(worst_runs, key=_p99)
    return f"The nearest is {figure(_p99(nearest))} ms, at {nearest.label}."


def _runs(result: Result, report: Report) -> list[Result]:
    return choice.repeats_of(result, report.results)


def _p99(result: Result) -> float:
    return result.latency_ms["p99"]


def _warnings(report: Report) -> Iterator[str]:
    def where(applies: Callable[[Result], object]) -> str:
        labels = list(dict.fromkeys(result.label for result in report.results if applies(result)))
        if len(labels) > _MAX_LABELS:
            return f"in {len(labels)} of the measurements"
        return f"at {' and at '.join(labels)}" if labels else ""

    if at := where(lambda result: bottleneck(result) == "cpu"):
        yield (
            f"bench itself is the bottleneck {at}: it used about a whole core, which is all that "
            "one Python process can use. The server may do more; run several benches at once, "
            "and add up their results"
        )
    if at := where(lambda result: bottleneck(result) == "callers"):
        yield (
            f"bench itself is the bottleneck {at}: calls were sent late because all of its callers "
            "were busy, though the server had almost no queue; raise --callers"
        )
    if at := where(lambda result: bottleneck(result) == "timing"):
        yield (
            f"bench itself sent calls late {at}, by over a quarter of their latency, as it did not "
            "get the CPU in time"
        )
    for result in report.results:
        if not result.kept_up and not result.settings:
            unsent = f"{counted(result.unsent, 'call')} never got a turn, and " * bool(
                result.unsent
            )
            yield (
                f"the rate of {result.load} was not kept up: {unsent}the latencies would grow with "
                "a longer run"
            )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    used = max((result.own_cores for result in report.results), default=0)
    if report.is_local and cores and used >= _LARGE_SHARE * cores:
        yield (
            f"bench used up to {used:.1f} of this machine's {counted(cores, 'core')}, which the "
            "server shares; with its callers elsewhere, the server may do more"
        )
    if report.results and report.load_average > _BUSY_LOAD * (os.cpu_count() or 1):
        yield (
            f"this machine was busy already, with a load average of {report.load_average:.0f}, so "
            "the figures are likely to be worse than the model can do, and to vary"
        )
    if at := where(lambda result: 0 < result.calls < _CALLS_FOR_P99):
        yield f"under 100 calls succeeded {at}, so p99 is just the slowest call; raise --seconds"
    if at := where(lambda result: result.unfinished and result.is_complete):
        yield f"some calls had not ended in time {at}, and are in none of the figures"
