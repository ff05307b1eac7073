"""The sections that time one caller. Each shows its tables, and says if its targets are met."""

import functools
import sys
from collections.abc import Callable, Iterable

import torch

from benchmarks.old_readers import BARE, READERS
from benchmarks.peers import lineup as rows
from benchmarks.peers import measure, report, targets
from benchmarks.peers.lineup import Lineup
from benchmarks.peers.measure import Work
from benchmarks.peers.plan import Plan
from benchmarks.timing import Times, race

_HEATMAP = "reply", "348 KB"


def latency(lineup: Lineup, plan: Plan) -> bool:
    others = plan.either([rows.GRPC, *rows.PEERS, rows.SOCKET], list(rows.BEST_PEERS))
    times = _times(lineup, plan, [rows.ONE_HOST, rows.TCP, *others])
    plan.publish("latency", report.latency_tables(times))
    if plan.is_whole:
        report.write_chart(times)
    return _compare(plan, "ratios", "Against the best peer", times, targets.LATENCY)


def tls(lineup: Lineup, plan: Plan) -> bool:
    times = _times(lineup, plan, [rows.TLS, rows.TLS_SOCKET])
    return _compare(plan, "tls", "With TLS", times, targets.TLS)


def triton(lineup: Lineup, plan: Plan) -> bool:
    names = rows.BY_TRITON_HTTP, rows.TRITON_HTTP, rows.BY_TRITON_GRPC, rows.TRITON_GRPC
    times = _times(lineup, plan, names, is_brief=True)
    return _compare(plan, "triton", "tensorferry / Triton", times, targets.TRITON_CLIENTS)


def stub(lineup: Lineup, plan: Plan) -> bool:
    names = rows.NATIVE_BARE, rows.FLOOR
    times = _times(lineup, plan, names, is_brief=True)
    return _compare(plan, "stub", "Native / TorchServe", times, targets.STUBS)


def torchserve(lineup: Lineup, plan: Plan) -> bool:
    """The 348 KB reply, each way."""
    contenders = lineup.contenders([rows.ONE_HOST, rows.SHARED, rows.WIRE, rows.FLOOR])
    fetch = lineup.old_ways()
    expected = torch.rand(1, 17, 80, 64, generator=torch.Generator().manual_seed(0))

    def old_way(name: str) -> torch.Tensor:
        form, read = READERS[name]
        return read(fetch(form))

    old_ways: dict[str, Callable[[], object]] = {}
    for name in READERS.keys() - {BARE}:
        old_ways[name] = functools.partial(old_way, name)
        if not torch.equal(old_way(name), expected):
            sys.exit(f"{name} gave a wrong result")
    with measure.checked_calls(contenders, _HEATMAP) as calls:
        race(calls, dict.fromkeys(calls, plan.either(1000, 10)), 1)  # for the JVM, at this size
        ways = calls | dict(sorted(old_ways.items()))
        counts = {name: 1 if "tolist" in name else 100 for name in ways}
        times = race(ways, counts, plan.either(10, 1))
    return plan.publish("old ways", report.old_ways_table(times), targets.of_torchserve(times))


def _times(
    lineup: Lineup, plan: Plan, names: Iterable[str], is_brief: bool = False
) -> dict[Work, dict[str, Times]]:
    """`is_brief` is for a section that needs no p99, and so can end a slow turn early."""
    contenders = lineup.contenders(names)
    is_whole = not (is_brief or plan.is_quick)
    large_rounds = 5 if is_whole else plan.either(2, 1)
    return {work: measure.latency(contenders, work, large_rounds, is_whole) for work in plan.works}


def _compare(
    plan: Plan,
    section: str,
    title: str,
    times: dict[Work, dict[str, Times]],
    comparisons: list[targets.Comparison],
) -> bool:
    text = report.ratio_table(title, times, comparisons)
    if not plan.is_whole and section != "ratios":
        print(f"\n{report.latency_tables(times)}")
    return plan.publish(section, text, targets.of_times(times, comparisons), shows_misses=True)
