"""What the timed calls have to reach."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.page import Target
from benchmarks.peers import lineup
from benchmarks.peers.lineup import FLOOR, MOSEC, ONE_HOST, SHARED, TCP, WIRE
from benchmarks.peers.measure import SIZES, WORKS, Load, Work
from benchmarks.timing import Times

# For each handler, its rows on the native server and on TorchServe.
STUBS = {
    "TensorHandler": (lineup.NATIVE_STUB, lineup.STOCK_STUB),
    "Bare bytes": (lineup.NATIVE_BARE, FLOOR),
}

_RATIOS: list[tuple[str, Work, Sequence[str], float]] = [
    *((ONE_HOST, work, lineup.PEERS, 0.8) for work in WORKS),
    (ONE_HOST, ("reply", "348 KB"), [lineup.TEXT], 1 / 1000),
    *((TCP, work, lineup.WIRE_PEERS, 0.8) for work in WORKS),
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


def of_latency(times: Mapping[Work, Mapping[str, Times]]) -> Iterator[Target]:
    for ours, work, others, most in _RATIOS:
        yield _at_most(most, times[work], work, ours, others)
    for kind in ("reply", "echo"):
        added = times[kind, "1 KB"][WIRE].median - times[kind, "1 KB"][FLOOR].median
        claim = f"{WIRE}, 1 KB {kind}, against {FLOOR}, at most +0.20 ms"
        yield Target(claim, f"{added:+.2f} ms", added <= 0.2)


def of_stubs(times: Mapping[Work, Mapping[str, Times]]) -> Iterator[Target]:
    for native, stock in STUBS.values():
        for work in WORKS:
            yield _at_most(1, times[work], work, native, [stock])


def of_paths(paths: Mapping[Work, Mapping[str, tuple[str, str]]]) -> Iterator[Target]:
    for (kind, size), taken in paths.items():
        for name, (steady, paused) in taken.items():
            claim = f"{name}, {size} {kind}, takes the same direct path after a pause"
            is_same = paused == steady and steady.startswith("direct")
            yield Target(claim, f"{steady}, then {paused}", is_same)


def of_throughput(rates: Mapping[Load, Mapping[str, float]]) -> Iterator[Target]:
    """Against every peer, so TCP has to beat Triton's shared memory too."""
    for ours in (ONE_HOST, TCP):
        for (size, callers), rate in rates.items():
            best, name = max((rate[name], name) for name in lineup.PEERS)
            claim = f"{ours}, replies a second, {size}, {callers} calling, against {name}, over 1"
            yield Target(claim, _shown(rate[ours] / best), rate[ours] > best)


def _at_most(
    most: float, times: Mapping[str, Times], work: Work, ours: str, others: Sequence[str]
) -> Target:
    best, name = min((times[name].median, name) for name in others)
    ratio = times[ours].median / best
    claim = f"{ours}, {work[1]} {work[0]}, against {name}, at most {_shown(most)}"
    return Target(claim, _shown(ratio), ratio <= most)


def _shown(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio > 0.01 else f"1/{1 / ratio:,.0f}"
