"""Many small models on each engine: time to start, memory, and time to replace a worker."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import tensorferry
from benchmarks import running
from benchmarks.archiver import archive
from benchmarks.page import Target, table, write_section

MODELS = 20
KILLS = 3

_HANDLER = Path(__file__).parents[2] / "handlers" / "tensor_handler.py"
_PATIENCE_S = 30
_SETTLE_S = 1
_MIB = 2**20


class Figures(NamedTuple):
    ready_s: float
    total_mib: float
    front_mib: float
    recovery_s: float


_TITLES = (
    "Seconds until every model has answered",
    "Memory of all processes (PSS), MiB",
    "Memory of the idle front or JVM (RSS), MiB",
    "Seconds from a worker's kill to its model's next answer, at worst",
)


def section(folder: Path) -> bool:
    folder.mkdir()
    x = torch.rand(1, 64)
    expected = {f"small{number}": _save(folder, f"small{number}", x) for number in range(MODELS)}
    native, stock = (_measure(folder, engine, x, expected) for engine in ("native", "torchserve"))
    rows = [
        [title, _shown(ours), _shown(theirs), f"{ours / theirs:.2f}"]
        for title, ours, theirs in zip(_TITLES, native, stock, strict=True)
    ]
    start = native.ready_s / stock.ready_s
    memory = native.total_mib / stock.total_mib
    idle = native.front_mib
    recovery = native.recovery_s
    targets = [
        Target("ready in a quarter of TorchServe's time", f"{start:.2f}", start <= 1 / 4),
        Target("a third of TorchServe's memory", f"{memory:.2f}", memory <= 1 / 3),
        Target("the idle front takes under 100 MiB", f"{idle:.0f} MiB", idle < 100),
        Target("a killed worker's model answers within 1 s", f"{recovery:.2f} s", recovery <= 1),
    ]
    header = [f"{MODELS} small models", "Native", "TorchServe", "Ratio"]
    return write_section("startup", table(header, rows), targets)


@torch.no_grad()
def _save(folder: Path, name: str, x: torch.Tensor) -> torch.Tensor:
    """Archive a new perceptron. Returns its answer to `x`."""
    layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(*layers).eval()
    torch.jit.save(torch.jit.script(model), folder / "model.pt")
    archive(folder, name, _HANDLER, serialized_file=folder / "model.pt")
    answer: torch.Tensor = model(x)
    return answer


def _measure(
    folder: Path, engine: str, x: torch.Tensor, expected: dict[str, torch.Tensor]
) -> Figures:
    started = time.perf_counter()
    with tensorferry.serve(folder, engine=engine) as server, server.client(retries=0) as client:

        def call(name: str, timeout: float = _PATIENCE_S) -> None:
            answer = client.predict(name, x, timeout=timeout)
            if not torch.allclose(answer, expected[name], atol=1e-5):
                sys.exit(f"{name} gave a wrong answer on the engine {engine}")

        for name in expected:
            call(name)
        ready = time.perf_counter() - started
        time.sleep(_SETTLE_S)
        total = sum(process.memory_full_info().pss for process in running.processes(server))
        front = running.front(server).memory_info().rss
        recovery = max(_recovery(server, name, call) for name in list(expected)[:KILLS])
    return Figures(ready, total / _MIB, front / _MIB, recovery)


def _recovery(server: tensorferry.Server, name: str, call: Callable[[str, float], None]) -> float:
    [worker] = running.workers(server, name)
    killed = time.perf_counter()
    worker.kill()
    while (left := killed + _PATIENCE_S - time.perf_counter()) > 0:
        time.sleep(0.01)
        # A call that reaches the dying worker can hang on TorchServe, so wait until it is gone.
        if not worker.is_running():
            with contextlib.suppress(tensorferry.Unavailable, tensorferry.Timeout):
                call(name, left)
                return time.perf_counter() - killed
    return math.inf


def _shown(value: float) -> str:
    if math.isinf(value):
        return f"over {_PATIENCE_S}"
    return f"{value:,.{2 if value < 50 else 0}f}"
