"""One [1, 17, 80, 64] float32 reply, each way. Exits 1 if a target is missed.

All but the last row are on one stock TorchServe.
"""

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import stubs
from benchmarks.archiver import archive
from benchmarks.old_readers import BARE, READERS
from benchmarks.timing import WARMUP_CALLS, race, verdict
from tensorferry import encode, serve

HANDLERS = Path(__file__).parent / "handlers"
OURS = "tensorferry, `Predictions`"
SHARED = "tensorferry, `Predictions` with shared memory"
DIRECT = "tensorferry, native server on one host"


def main(folder: Path) -> bool:
    generated = stubs.generate(folder)
    archives = [archive(folder, n, HANDLERS / f"{n}.py") for n in ("old_ways", "fixed_reply")]
    expected = torch.rand(1, 17, 80, 64, generator=torch.Generator().manual_seed(0))
    tiny = torch.zeros(1)

    with (
        serve(*archives, engine="torchserve") as server,
        serve(archives[1], engine="native") as native,
        native.client() as direct,
        server.client(shared_memory=True, direct=False) as shared,
        server.client(shared_memory=False, direct=False) as wire,
        stubs.stock_stub(server, generated) as fetch,
    ):

        def old_way(form: bytes, read: Callable[[bytes], torch.Tensor]) -> torch.Tensor:
            return read(fetch("old_ways", {"format": form}))

        ways: dict[str, Callable[[], torch.Tensor]] = {
            name: functools.partial(old_way, *way) for name, way in READERS.items()
        }
        ways[OURS] = lambda: wire.predict("fixed_reply", tiny)
        ways[SHARED] = lambda: shared.predict("fixed_reply", tiny)
        ways[DIRECT] = lambda: direct.predict("fixed_reply", tiny)
        sizes = {name: len(fetch("old_ways", {"format": way[0]})) for name, way in READERS.items()}
        size = len(fetch("fixed_reply", {"data": encode(tiny)}))
        sizes |= dict.fromkeys([OURS, SHARED, DIRECT], size)

        for _ in range(WARMUP_CALLS):
            ways[BARE]()
            ways[OURS]()
            ways[SHARED]()
        times = race(ways, {name: 1 if "tolist" in name else 100 for name in ways}, rounds=20)
        for name, way in ways.items():
            if not torch.equal(way(), expected):
                sys.exit(f"{name} gave a wrong tensor")

    ratio = {name: taken.median / times[OURS].median for name, taken in times.items()}
    print("| Reply as | Median ms | p99 ms | Bytes | Time against `Predictions` |")
    print("|---|--:|--:|--:|--:|")
    for name, (median, p99) in times.items():
        print(f"| {name} | {median:.2f} | {p99:.2f} | {sizes[name]:,} | {ratio[name]:.2f}x |")
    print()
    literal, as_json, saved, bare = (ratio[name] for name in READERS)
    extra = sizes[OURS] - expected.nbytes
    return all(
        [
            verdict("200x faster than literal_eval", f"{literal:.0f}x", literal >= 200),
            verdict("50x faster than JSON", f"{as_json:.0f}x", as_json >= 50),
            verdict("ahead of torch.save", f"{saved:.2f}x", saved > 1),
            verdict("within 1.3x of bare bytes", f"{1 / bare:.2f}x", 1 / bare <= 1.3),
            verdict("at most 256 bytes beyond the data", str(extra), extra <= 256),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
