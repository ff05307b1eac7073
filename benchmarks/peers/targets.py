"""The targets, as rows of: ours, against what, the bound, the figure, and whether it is met."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.peers import lineup
from benchmarks.peers.lineup import FLOOR, MOSEC, ONE_HOST, SHARED, TCP, WIRE
from benchmarks.peers.measure import SIZES, WORKS, Load, Work
from benchmarks.timing import Times

Row = tuple[str, str, str, str, bool]

_RATIOS: list[tuple[str, Work, Sequence[str], float]] = [
    *((ONE_HOST, work, lineup.PEERS, 0.75) for work in WORKS),
    (ONE_HOST, ("reply", "348 KB"), [lineup.TEXT], 1 / 1000),
    *((TCP, work, lineup.WIRE_PEERS, 0.75 if work[1] == "1 KB" else 0.5) for work in WORKS),
    *((TCP, work, [lineup.SOCKET], 1.5) for work in WORKS if SIZES[work[1]] >= 2**22),
    (WIRE, ("reply", "4 MiB"), [lineup.TRITON_GRPC], 1.0),
    (WIRE, ("reply", "64 MiB"), [lineup.TRITON_GRPC], 0.5),
    (WIRE, ("reply", "64 MiB"), [MOSEC], 1.0),
    (WIRE, ("echo", "64 MiB"), [lineup.TRITON_GRPC], 0.75),
    (SHARED, ("echo", "4 MiB"), [lineup.TRITON_SHARED], 0.75),
    (SHARED, ("reply", "64 MiB"), [lineup.TRITON_SHARED], 0.75),
    (SHARED, ("echo", "64 MiB"), [lineup.TRITON_SHARED], 0.75),
    (SHARED, ("reply", "348 KB"), [lineup.TEXT], 1 / 500),
]


def of_latency(times: Mapping[Work, Mapping[str, Times]]) -> Iterator[Row]:
    for ours, work, others, most in _RATIOS:
        best, name = min((times[work][name].median, name) for name in others)
        ratio = times[work][ours].median / best
        what = f"{ours}, {work[1]} {work[0]}"
        yield what, name, f"at most {_shown(most)}", _shown(ratio), ratio <= most
    for kind in ("reply", "echo"):
        added = times[kind, "1 KB"][WIRE].median - times[kind, "1 KB"][FLOOR].median
        yield f"{WIRE}, 1 KB {kind}", FLOOR, "at most +0.20 ms", f"{added:+.2f} ms", added <= 0.2


def of_throughput(rates: Mapping[Load, Mapping[str, float]]) -> Iterator[Row]:
    """Against every peer, so TCP has to beat Triton's shared memory too."""
    for ours in (ONE_HOST, TCP):
        for (size, callers), rate in rates.items():
            best, name = max((rate[name], name) for name in lineup.PEERS)
            what = f"{ours}, replies a second, {size}, {callers} calling"
            yield what, name, "over 1", _shown(rate[ours] / best), rate[ours] > best


def _shown(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio > 0.01 else f"1/{1 / ratio:,.0f}"
