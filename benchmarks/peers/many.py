"""200 small models that load on demand: the server's memory, and the time of a first call."""

from __future__ import annotations

import contextlib
import json
import statistics
import sys
import time
import zipfile
from pathlib import Path

import psutil
import torch

import tensorferry
from benchmarks import running
from benchmarks.page import Target, table, write_section

MODELS = 200
IDLE_S = 3

_MANIFEST = "MAR-INF/MANIFEST.json"
_CALLS_PER_SAMPLE = 10
_MIB = 2**20


def section(folder: Path) -> bool:
    """Calls each model once, one after the other. Each gets a worker, which ends after IDLE_S."""
    x = torch.rand(1, 64)
    expected = _pack(folder, x)
    seconds = []
    memory = []
    with (
        tensorferry.serve(folder, workers=(0, 1), idle_timeout=IDLE_S) as server,
        server.client(retries=0) as client,
    ):
        before = _mib(server)
        for number in range(MODELS):
            started = time.perf_counter()
            answer = client.predict(f"small{number}", x)
            seconds.append(time.perf_counter() - started)
            if not torch.allclose(answer, expected, atol=1e-5):
                sys.exit(f"small{number} gave a wrong answer")
            if (number + 1) % _CALLS_PER_SAMPLE == 0:
                memory.append(_mib(server))
    rows = [
        ["Memory before any call (PSS), MiB", f"{before:,.0f}"],
        ["Memory at its highest, MiB", f"{max(memory):,.0f}"],
        ["Memory right after each has been called, MiB", f"{memory[-1]:,.0f}"],
        ["Seconds for a first call, median", f"{statistics.median(seconds):.2f}"],
        ["Seconds for a first call, at worst", f"{max(seconds):.2f}"],
    ]
    header = [f"{MODELS} small models, `--workers 0-1 --idle-timeout {IDLE_S}`", "Native"]
    targets = [
        Target("all stay under 2 GiB", f"{max(memory):,.0f} MiB", max(memory) < 2048),
        Target("a first call takes under 0.5 s", f"{max(seconds):.2f} s", max(seconds) < 0.5),
    ]
    return write_section("many", table(header, rows), targets)


@torch.no_grad()
def _pack(folder: Path, x: torch.Tensor) -> torch.Tensor:
    """Pack a perceptron as `pack` does by default, and copy it under each name."""
    layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(*layers).eval()
    tensorferry.pack(model, name="small", examples=[x], store=folder)
    with zipfile.ZipFile(folder / "small.mar") as packed:
        files = {name: packed.read(name) for name in packed.namelist()}
    (folder / "small.mar").unlink()
    manifest = json.loads(files[_MANIFEST])
    for number in range(MODELS):
        manifest["model"]["modelName"] = f"small{number}"
        files[_MANIFEST] = json.dumps(manifest).encode()
        with zipfile.ZipFile(folder / f"small{number}.mar", "w") as copy:
            for name, content in files.items():
                copy.writestr(name, content)
    answer: torch.Tensor = model(x)
    return answer


def _mib(server: tensorferry.Server) -> float:
    total = 0
    for process in running.processes(server):
        with contextlib.suppress(psutil.Error):  # a worker that has just ended
            total += process.memory_full_info().pss
    return total / _MIB
