"""A batch through the handler on a GPU: pinned, non-blocking copies against plain ones."""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.loader import Worker
from benchmarks.timing import race
from tensorferry import decode, encode
from tensorferry.runner.devices import Transfer

HANDLER = Path(__file__).parent / "handlers" / "double.py"
SHAPES = {"348 KB": (1, 17, 80, 64), "4 MiB": (1, 2**20), "64 MiB": (1, 2**24)}


def main(folder: Path, gpu_id: int | None, rounds: int = 10) -> None:
    os.environ["TS_MAX_RESPONSE_SIZE"] = str(2**28)
    workers = {name: Worker(folder, HANDLER, gpu_id) for name in ("pinned", "plain")}
    workers["plain"].runner.transfer = Transfer(workers["plain"].handler.device)
    print("| Tensor | Requests | Pinned ms | Plain ms | Ratio |\n|---|--:|--:|--:|--:|")
    for size, shape in SHAPES.items():
        tensor = torch.rand(shape)
        for count in (1, 4):
            payloads = [encode(tensor)] * count
            runs = {name: functools.partial(w.batch, *payloads) for name, w in workers.items()}
            for run in runs.values():
                torch.testing.assert_close(decode(run()[-1]), tensor * 2, rtol=0, atol=0)
            times = race(runs, dict.fromkeys(runs, 2), rounds)
            pinned, plain = times["pinned"].median, times["plain"].median
            print(f"| {size} | {count} | {pinned:.2f} | {plain:.2f} | {pinned / plain:.2f} |")


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name(0))
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), gpu_id=0)
    else:
        print("The GPU benchmark is skipped: torch finds no CUDA device.")
