"""A report as `--json` prints it. Programs read these keys, so do not rename them."""

from __future__ import annotations

from typing import Any

from tensorferry.bench.report import findings
from tensorferry.bench.report.contents import Report
from tensorferry.bench.results import Result


def to_plain(report: Report) -> dict[str, Any]:
    workload, best, budget = report.workload, report.best, report.options.p99
    return {
        "model": report.model,
        "version": report.version,
        "address": report.address,
        "requests": workload
        and {"source": workload.source, "count": len(workload.values), "first": workload.first()},
        "results": [_result(result, budget) for result in report.results],
        "p99_budget_ms": budget,
        "best": best and _result(best, budget),
        "flags": best.settings.flags if best and best.settings else None,
        "notes": findings.notes(report),
        "interrupted": report.was_interrupted,
    }


def _result(result: Result, budget_ms: float | None) -> dict[str, Any]:
    mean_batch_size = result.mean_batch_size
    return {
        **(result.settings._asdict() if result.settings else {}),
        **result.load._asdict(),
        "seconds": round(result.seconds, 3),
        "calls": result.calls,
        "calls_per_second": round(result.calls_per_second, 3),
        "latency_ms": _rounded(result.latency_ms) or None,
        "time_ms": _rounded(result.parts_ms),
        "mean_batch_size": mean_batch_size and round(mean_batch_size, 2),
        "batch_sizes": result.batch_sizes,
        "paths": result.paths,
        "errors": result.errors,
        "causes": [cause._asdict() for cause in result.causes],
        "unsent": result.unsent,
        "unfinished": result.unfinished,
        "kept_up": result.kept_up,
        "bench_cores": round(result.own_cores, 2),
        "bench_bottleneck": findings.bottleneck(result),
        "meets_budget": None if budget_ms is None else result.meets(budget_ms),
        "complete": result.is_complete,
    }


def _rounded(ms: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in ms.items()}
