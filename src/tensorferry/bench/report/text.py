"""A report for the terminal: tables, a bar chart, errors, notes and the verdict."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Mapping, Sequence

from tensorferry.bench import choice
from tensorferry.bench.report import findings
from tensorferry.bench.report.contents import Report
from tensorferry.bench.results import Result, Settings, counted, figure, parts_in
from tensorferry.errors import printable

_SOURCES = {
    "files": "from your files",
    "examples": "from the model's examples",
    "signature": "made up from the model's signature",
}
_MAX_WIDTH = 100
_LEFT_ALIGNED = "PATH", "BUDGET"
_RARE_SHARE = 0.005


def page(report: Report, encoding: str) -> str:
    width = min(max(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, 50), _MAX_WIDTH)
    block = "█" if "█".encode(encoding, "ignore") else "#"
    answered = [result for result in report.results if result.calls]
    shown, which = answered, ""
    if report.options.archive:  # repeating every row in all three tables would bury the verdict
        shown, which = _one_for_each_setting(answered, report), ", at each setting's best load"
    errors = [
        f"error: {counted(cause.calls, 'call')} at {result.label}: {cause.error}: {cause.message}"
        for result in report.results
        for cause in result.causes
    ]
    remarks = [*errors, *(f"note: {note}" for note in findings.notes(report))]
    sections = [
        _heading(report),
        _table([_row(result, report) for result in report.results]),
        _time_table(shown, which),
        _bars(shown, width, block),
        [line for remark in remarks for line in _wrapped(remark, width)],
        findings.verdict(report),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def title(report: Report) -> str:
    where = report.address and f"at {report.address}"
    return " ".join(filter(None, [report.model, report.version, where]))


def _one_for_each_setting(results: Sequence[Result], report: Report) -> list[Result]:
    def one(settings: Settings | None) -> Result:
        own = [result for result in results if result.settings == settings]
        nearest = min(own, key=lambda result: result.latency_ms["p99"])
        return choice.best(own, report.options.p99 or 0) or nearest

    return list(map(one, dict.fromkeys(result.settings for result in results)))


def _heading(report: Report) -> list[str]:
    if not (workload := report.workload):
        return []
    count = len(workload.values)
    requests = f"{counted(count, 'request')} {_SOURCES[workload.source]}"
    return [
        f"{title(report)}, {report.options.seconds:g} s for each load",
        f"{requests}{', the first' * (count > 1)}: {workload.first()}",
    ]


def _keys(result: Result) -> dict[str, str]:
    """The columns that say what was measured."""
    settings, (callers, rate) = result.settings, result.load
    keys = {"WORKERS": str(settings[0]), "BATCH SIZE": str(settings[1])} if settings else {}
    return keys | ({"CALLERS": str(callers)} if rate is None else {"RATE": f"{rate:,.10g}"})


def _row(result: Result, report: Report) -> dict[str, str]:
    mean, budget = result.mean_batch_size, report.options.p99
    row = _keys(result) | {"CALLS/S": figure(result.calls_per_second)}
    for name in ("p50", "p90", "p99"):
        row[f"{name.upper()} MS"] = figure(result.latency_ms[name]) if result.calls else "-"
    row["ERRORS"] = f"{result.errors:,}"
    row["BATCH (MAX)"] = f"{mean:.1f} ({max(result.batch_sizes)})" if mean else "-"
    row["PATH"] = _paths(result)
    if budget is not None:
        row["BUDGET"] = "best" if result is report.best else _budget_status(result, budget)
    return row


def _budget_status(result: Result, budget_ms: float) -> str:
    if result.meets(budget_ms):
        return "met"
    if not result.is_complete:
        return "cut short"
    if result.unfinished:
        return "no answer"
    return "errors" if result.errors else "missed" if result.kept_up else "fell behind"


def _paths(result: Result) -> str:
    """Leaves out rare paths, such as that of a first call, which has no shared memory yet."""
    shares = {path: calls / result.calls for path, calls in result.paths.items()}
    usual = {path: share for path, share in shares.items() if share >= _RARE_SHARE}
    if len(usual) <= 1:
        return next(iter(usual), "-")
    return ", ".join(f"{path} {share:.0%}" for path, share in usual.items())


def _time_table(results: Sequence[Result], which: str) -> list[str]:
    parts = parts_in(results)
    rows = [
        _keys(result)
        | {part.upper(): figure(result.parts_ms.get(part, 0)) for part in parts}
        | {"TOTAL": figure(result.latency_ms["mean"])}
        for result in results
    ]
    return [f"Where the time went, in ms for the mean call{which}:", *_table(rows)] if rows else []


def _bars(results: Sequence[Result], width: int, block: str) -> list[str]:
    if len(results) < 2:
        return []
    keys = _table(list(map(_keys, results)))
    columns = []
    for name, values in (
        ("CALLS/S", [result.calls_per_second for result in results]),
        ("P99 MS", [result.latency_ms["p99"] for result in results]),
    ):
        room = (width - len(keys[0]) - 1) // 2 - 2
        longest = max(room - len(figure(max(values))) - 2, 1)
        bars = [f"{block * max(1, round(longest * v / max(values)))} {figure(v)}" for v in values]
        columns.append([text.ljust(room) for text in [name, *bars]])
    return ["  ".join(cells).rstrip() for cells in zip(keys, *columns)]


def _table(rows: Sequence[Mapping[str, str]]) -> list[str]:
    if not rows:
        return []
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    return [
        "  ".join(
            row[name].ljust(width) if name in _LEFT_ALIGNED else row[name].rjust(width)
            for name, width in widths.items()
        ).rstrip()
        for row in [{name: name for name in widths}, *rows]
    ]


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(
        text, width, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
