"""What bench found. `--json` prints it as it is, and the tables are made from the same fields."""

from __future__ import annotations

import math
import os
import shlex
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorferry.bench.options import Options
from tensorferry.bench.results import PARTS, Result, best_runs, counted, figure, within_budget
from tensorferry.errors import printable

Plain = dict[str, Any]

_SOURCES = {
    "files": "from your files",
    "examples": "from the model's examples",
    "signature": "made up from the model's signature",
}
_BOTTLENECKS = {
    "cpu": "it used about a whole core, which is all that one Python process can use. The server "
    "may do more; run several benches at once, and add up their results",
    "callers": "calls were sent late because all of its callers were busy, though the server had "
    "almost no queue; raise --callers",
    "timing": "it sent calls late, by over a quarter of their latency, as it did not get the CPU "
    "in time",
}
_LARGE_SHARE = 0.2  # of the machine's cores
_BUSY_LOAD = 2  # for each core. A run of bench just before leaves less than this
_MAX_LABELS = 4
_RARE_SHARE = 0.005
_WRAPPER = textwrap.TextWrapper(80, "", "  ", break_long_words=False, break_on_hyphens=False)


def say(text: str) -> None:
    """Progress goes to stderr, so that stdout has only the report."""
    print(printable(text), file=sys.stderr, flush=True)


@dataclass
class Report:
    """It is filled in step by step, so Ctrl-C loses nothing."""

    options: Options
    model: str
    version: str | None
    is_local: bool = True
    requests: Plain | None = None
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    was_interrupted: bool = False
    load_average: float = 0  # before bench added its own load

    @property
    def title(self) -> str:
        where = self.options.address and f"at {self.options.address}"
        return printable(" ".join(filter(None, [self.model, self.version, where])))

    @property
    def best(self) -> Result | None:
        runs = best_runs(self.results, self.options.p99) if self.options.p99 else []
        return runs[-1] if runs else None

    @property
    def has_failed(self) -> bool:
        return not (self.best if self.options.p99 else all(r.calls for r in self.results))

    def to_plain(self) -> Plain:
        """Programs read these keys, so do not rename them."""
        best = self.best
        return {
            "model": self.model,
            "version": self.version,
            "address": self.options.address,
            "requests": self.requests,
            "results": [_plain(result, self.options.p99) for result in self.results],
            "p99_budget_ms": self.options.p99,
            "best": best and _plain(best, self.options.p99),
            "flags": best and _flags(best),
            "notes": [*self.notes, *_warnings(self)],
            "interrupted": self.was_interrupted,
        }

    def to_text(self) -> str:
        plain = self.to_plain()
        rows = [_row(fields) for fields in plain["results"]]
        if budget := self.options.p99:
            best = self.best
            for row, result in zip(rows, self.results):
                row["BUDGET"] = "best" if result is best else result.against(budget)
        remarks = [
            f"error: {counted(calls, 'call')} at {result}: {error}: {message}"
            for result in self.results
            for (error, message), calls in result.causes.most_common()
        ]
        remarks += [f"note: {note}" for note in plain["notes"]]
        sections = [
            _heading(self),
            _table(rows),
            _time_table([fields for fields in plain["results"] if fields["calls"]]),
            [line for remark in remarks for line in _WRAPPER.wrap(remark)],
            _verdict(self),
        ]
        return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _plain(result: Result, budget_ms: float | None) -> Plain:
    sizes = result.batch_sizes
    batched = sum(sizes.values())
    return {
        **(result.settings._asdict() if result.settings else {}),
        **result.load._asdict(),
        "seconds": round(result.seconds, 3),
        "calls": result.calls,
        "calls_per_second": round(result.calls_per_second, 3),
        "latency_ms": {name: round(ms, 4) for name, ms in result.latency_ms.items()} or None,
        "time_ms": {part: round(ms, 4) for part, ms in result.time_ms.items()},
        "mean_batch_size": round(sum(sizes.elements()) / batched, 2) if batched else None,
        "batch_sizes": dict(sorted(sizes.items())),
        "paths": dict(result.paths.most_common()),
        "errors": result.errors,
        "causes": [
            {"error": error, "message": message, "calls": calls}
            for (error, message), calls in result.causes.most_common()
        ],
        "unsent": result.unsent,
        "unfinished": result.unfinished,
        "kept_up": result.kept_up,
        "bench_cores": round(result.bench_cores, 2),
        "bench_bottleneck": result.bottleneck,
        "meets_budget": budget_ms and result.meets(budget_ms),
        "complete": result.is_complete,
    }


def _flags(result: Result) -> str | None:
    return "--workers {} --batch-size {}".format(*result.settings) if result.settings else None


def _warnings(report: Report) -> Iterator[str]:
    """When not to trust the figures."""
    results = report.results
    for bottleneck, why in _BOTTLENECKS.items():
        if at := _where([r for r in results if r.bottleneck == bottleneck]):
            yield f"bench itself is the bottleneck {at}: {why}"
    for result in results:
        if not result.kept_up and not result.settings:
            unsent = f"{counted(result.unsent, 'call')} never got a turn, and "
            yield (
                f"the rate of {result.load} was not kept up: {unsent if result.unsent else ''}"
                "the latencies would grow with a longer run"
            )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    used = max((result.bench_cores for result in results), default=0)
    if report.is_local and cores and used >= _LARGE_SHARE * cores:
        yield (
            f"bench used up to {used:.1f} of this machine's {counted(cores, 'core')}, which the "
            "server shares; with its callers elsewhere, the server may do more"
        )
    if results and report.load_average > _BUSY_LOAD * (os.cpu_count() or 1):
        yield (
            f"this machine was busy already, with a load average of {report.load_average:.0f}, so "
            "the figures are likely to be worse than the model can do, and to vary"
        )
    if at := _where([r for r in results if 0 < r.calls < 100]):
        yield f"under 100 calls succeeded {at}, so p99 is just the slowest call; raise --seconds"
    if at := _where([r for r in results if r.unfinished and r.is_complete]):
        yield f"some calls had not ended in time {at}, and are in none of the figures"
    if report.was_interrupted:
        cut = [f" after {figure(r.seconds)} s at {r}" for r in results if not r.is_complete]
        yield "interrupted" + ("".join(cut) if results else " before any measurement")


def _where(results: Sequence[Result]) -> str:
    labels = dict.fromkeys(map(str, results))
    if len(labels) > _MAX_LABELS:
        return f"in {len(labels)} of the measurements"
    return " and ".join(f"at {label}" for label in labels)


def _verdict(report: Report) -> list[str]:
    options = report.options
    if options.p99 is None or not report.results:
        return []
    if not (runs := best_runs(report.results, options.p99)):
        return [f"Nothing that was tried meets a p99 of {options.p99:g} ms. {_nearest(report)}"]
    best = runs[-1]
    verdict = (
        f"Best within a p99 of {options.p99:g} ms: {best}, with {figure(best.calls_per_second)} "
        f"calls/s and a p99 of {figure(best.latency_ms['p99'])} ms."
    )
    if not options.archive:
        return [verdict]
    if len(runs) == 1:
        verdict += " It was measured only once."
    words = f"{shlex.quote(str(options.archive))} {_flags(best)}"
    if options.install_requirements:
        words += " --install-requirements"
    return [verdict, f"  tensorferry serve {words}", f"  tensorferry deploy {words}"]


def _nearest(report: Report) -> str:
    clean = within_budget(report.results, math.inf)
    if not clean:
        return "Each had errors or calls with no answer, fell behind its rate, or was cut short."
    worst = {str(last): max(r.latency_ms["p99"] for r in runs) for last, runs in clean.items()}
    nearest = min(worst, key=worst.__getitem__)
    return f"The nearest is {figure(worst[nearest])} ms, at {nearest}."


def _heading(report: Report) -> list[str]:
    if not (requests := report.requests):
        return []
    sent = f"{counted(requests['count'], 'request')} {_SOURCES[requests['source']]}"
    return [
        f"{report.title}, {report.options.seconds:g} s for each load",
        f"{sent}{', the first' * (requests['count'] > 1)}: {requests['first']}",
    ]


def _keys(fields: Plain) -> dict[str, str]:
    """The columns that say what was measured."""
    names = "workers", "batch_size", "rate" if fields["rate"] else "callers"
    return {n.upper().replace("_", " "): f"{fields[n]:,.10g}" for n in names if n in fields}


def _row(fields: Plain) -> dict[str, str]:
    row = _keys(fields) | {"CALLS/S": figure(fields["calls_per_second"])}
    for name in ("p50", "p90", "p99"):
        row[f"{name.upper()} MS"] = figure(fields["latency_ms"][name]) if fields["calls"] else "-"
    row["ERRORS"] = f"{fields['errors']:,}"
    mean = fields["mean_batch_size"]
    row["BATCH (MAX)"] = f"{mean:.1f} ({max(fields['batch_sizes'])})" if mean else "-"
    # Leave out rare paths, such as that of a first call, which has no shared memory yet.
    shares = {path: calls / fields["calls"] for path, calls in fields["paths"].items()}
    usual = [path for path in shares if shares[path] >= _RARE_SHARE]
    row["PATH"] = ", ".join(f"{p} {shares[p]:.0%}" if usual[1:] else p for p in usual) or "-"
    return row


def _time_table(results: Sequence[Plain]) -> list[str]:
    parts = [part for part in PARTS if any(part in fields["time_ms"] for fields in results)]
    rows = [
        _keys(fields)
        | {part.upper(): figure(fields["time_ms"].get(part, 0)) for part in parts}
        | {"TOTAL": figure(fields["latency_ms"]["mean"])}
        for fields in results
    ]
    return ["Where the time went, in ms for the mean call:", *_table(rows)] if rows else []


def _table(rows: Sequence[dict[str, str]]) -> list[str]:
    columns = []
    for name in rows[0] if rows else ():
        cells = [name, *(row[name] for row in rows)]
        align = str.ljust if name in ("PATH", "BUDGET") else str.rjust
        columns.append([align(cell, max(map(len, cells))) for cell in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*columns)]
