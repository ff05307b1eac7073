"""What the timed calls have to reach. Each target is a ratio of two figures from one run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.page import Target
from benchmarks.peers import lineup as rows
from benchmarks.peers.measure import SIZES, Work
from benchmarks.timing import Times

THROUGHPUT_GAIN = 2
NEIGHBOUR_P99_MS = 5
GROWTH = 1.5  # of the time or memory for each unit of work, at ten times the work


class Comparison(NamedTuple):
    """One figure of ours, divided by the best of the rivals' medians or p99s."""

    title: str
    ours: str
    rivals: Sequence[str]
    most: Mapping[str, float]  # by size; a size that is left out has no target
    figure: str = "median"
    against: str = "median"

    def ratio(self, times: Mapping[str, Times]) -> float:
        best = min(getattr(times[name], self.against) for name in self.rivals if name in times)
        return float(getattr(times[self.ours], self.figure) / best)


def _from(size: str, most: float) -> dict[str, float]:
    return {name: most for name in SIZES if SIZES[name] >= SIZES[size]}


LATENCY = [
    Comparison("One host, median", rows.ONE_HOST, rows.PEERS, _from("1 KB", 0.5)),
    Comparison("One host, p99", rows.ONE_HOST, rows.PEERS, _from("1 KB", 1), "p99", "p99"),
    Comparison("TCP, median", rows.TCP, rows.WIRE_PEERS, _from("1 KB", 0.5)),
    Comparison("TCP, p99", rows.TCP, rows.WIRE_PEERS, _from("1 KB", 1), "p99", "p99"),
]
TLS = [
    Comparison("Median / a bare TLS socket's", rows.TLS, [rows.TLS_SOCKET], _from("348 KB", 1.3)),
    Comparison("p99 / median", rows.TLS, [rows.TLS], _from("348 KB", 3), "p99"),
]
TRITON_CLIENTS = [
    Comparison(
        "`tritonclient.http`",
        rows.BY_TRITON_HTTP,
        [rows.TRITON_HTTP],
        {"1 KB": 1.25} | _from("348 KB", 1),
    ),
    Comparison(
        "`tritonclient.grpc`",
        rows.BY_TRITON_GRPC,
        [rows.TRITON_GRPC],
        {"1 KB": 1.5} | _from("4 MiB", 1),
    ),
]
STUBS = [Comparison("Bare bytes", rows.NATIVE_BARE, [rows.FLOOR], _from("1 KB", 1))]


def of_times(
    times: Mapping[Work, Mapping[str, Times]], comparisons: Sequence[Comparison]
) -> Iterator[Target]:
    for each in comparisons:
        for (kind, size), found in times.items():
            if size in each.most:
                yield _at_most(f"{each.title}, {size} {kind}", each.ratio(found), each.most[size])


def of_torchserve(times: Mapping[str, Times]) -> Iterator[Target]:
    ours = times[rows.WIRE].median
    yield _at_most(f"{rows.WIRE}, against bare bytes", ours / times[rows.FLOOR].median, 1.3)
    gain = times[rows.TEXT].median / ours
    yield Target(f"{rows.TEXT}, against {rows.WIRE}, at least 300", f"{gain:.0f}", gain >= 300)


def of_throughput(load: str, rates: Mapping[str, float]) -> Iterator[Target]:
    for ours, peers in ((rows.ONE_HOST, rows.PEERS), (rows.TCP, rows.WIRE_PEERS)):
        if ours in rates:
            best, name = max((rates[name], name) for name in peers if name in rates)
            gain = rates[ours] / best
            claim = f"{ours}, {load}, against {name}, at least {THROUGHPUT_GAIN}"
            yield Target(claim, f"{gain:.2f}", gain >= THROUGHPUT_GAIN)


def of_batching(
    model: str, ours: str, rates: Mapping[str, float], p99s: Mapping[str, float]
) -> Iterator[Target]:
    peers = rates.keys() - {ours}
    best, name = max((rates[name], name) for name in peers)
    gain = rates[ours] / best
    yield Target(f"{model}, calls a second, against {name}, over 1", f"{gain:.2f}", gain > 1)
    best, name = min((p99s[name], name) for name in peers)
    yield _at_most(f"{model}, p99, against {name}", p99s[ours] / best, 1)


def of_neighbour(mover: str, p99: float) -> Target:
    claim = f"A small call's p99 beside {mover}, under {NEIGHBOUR_P99_MS} ms"
    return Target(claim, f"{p99:.1f} ms", p99 < NEIGHBOUR_P99_MS)


def of_growth(what: str, usual: float, tenfold: float) -> Target:
    return _at_most(f"{what}, at ten times the size", tenfold / usual, 10 * GROWTH)


def _at_most(claim: str, ratio: float, most: float) -> Target:
    return Target(f"{claim}, at most {most:g}", f"{ratio:.2f}", ratio <= most)
