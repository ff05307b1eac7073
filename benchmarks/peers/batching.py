"""MiniLM and ResNet-50 under 16 callers, with each server's own batching.

Every server runs the same TorchScript file with the same number of threads.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import torch

import tensorferry
from benchmarks import running
from benchmarks.page import Target, figure, table
from benchmarks.peers import processes, raw, targets
from benchmarks.peers.lineup import LITSERVE, MOSEC, Lineup
from benchmarks.peers.plan import Plan
from benchmarks.timing import Times, turns

_OURS = "tensorferry"
_CALLERS = 16
# Half of the callers, so that a full batch always waits, and no server depends on its timer.
_BATCH_SIZE = 8
_WAIT_MS = 10
_THREADS = max(1, len(os.sched_getaffinity(0)) - 1)  # a core is left for the front and the callers
_WORDS = "the ferry crosses a wide river every morning and it rains on deck"


class _Workload(NamedTuple):
    network: torch.nn.Module
    inputs: list[torch.Tensor]
    example: torch.Tensor  # to trace with
    join: str  # how the peers make a batch
    calls: int  # in a turn
    warmup: int  # calls to our server, which examines each new size once


class _Entry(NamedTuple):
    protocol: raw.Protocol
    processes: Callable[[], list[psutil.Process]]


class _Embedder(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mask = x != 0
        states: torch.Tensor = self.encoder(x, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class _Classifier(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: torch.Tensor) -> Any:
        return self.network(x).logits


def _minilm(plan: Plan) -> _Workload:
    """Texts of 3 to 200 words, most of them short."""
    import transformers  # takes seconds, which no other section should pay

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    tokenize = functools.partial(tokenizer, return_tensors="pt", padding=True)
    draw = random.Random(0)
    lengths = [round(3 * (200 / 3) ** draw.random()) for _ in range(plan.either(250, 32))]
    texts = [" ".join(draw.choices(_WORDS.split(), k=length)) for length in lengths]
    inputs = [tokenize(text).input_ids for text in texts]
    network = _Embedder(transformers.AutoModel.from_pretrained(name))
    example = tokenize(["A text.", "A longer text than that."]).input_ids
    return _Workload(network, inputs, example, "group", len(inputs), plan.either(1000, 32))


def _resnet(plan: Plan) -> _Workload:
    import transformers

    name = "microsoft/resnet-50"
    network = _Classifier(transformers.AutoModelForImageClassification.from_pretrained(name))
    images = torch.rand(plan.either(16, 2), 1, 3, 224, 224, generator=torch.manual_seed(0))
    return _Workload(network, list(images), images[0], "stack", plan.either(32, 16), 32)


def section(lineup: Lineup, plan: Plan) -> bool:
    lines = []
    aims: list[Target] = []
    for model, make in {"MiniLM": _minilm, "ResNet-50": _resnet}.items():
        workload = make(plan)
        with (
            mock.patch.dict(os.environ, OMP_NUM_THREADS=str(_THREADS)),
            _served(workload, lineup.folder / model) as entries,
        ):
            rates, times, spent = _race(workload, entries, plan.either(4, 1))
        for name in entries:
            figures = rates[name], *times[name], spent[name]
            lines.append([f"{model}: {name}", *map(figure, figures)])
        aims += targets.of_batching(model, _OURS, rates, {n: t.p99 for n, t in times.items()})
    header = ["16 callers", "Calls a second", "Median ms", "p99", "Server's CPU for a call, ms"]
    return plan.publish("peers batching", table(header, lines), aims)


@contextlib.contextmanager
def _served(workload: _Workload, folder: Path) -> Iterator[dict[str, _Entry]]:
    folder.mkdir()
    file = folder / "model.pt"
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(workload.network.eval(), workload.example)  # type: ignore[no-untyped-call]
        traced.save(file)
    archive = tensorferry.pack(
        file,
        name="model",
        examples=workload.inputs[:1],
        batch_size=_BATCH_SIZE,
        pad=None if workload.join == "stack" else {"x": 0},
        store=folder,
    )
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(tensorferry.serve(archive, engine="native"))
        own = functools.partial(running.processes, server)
        entries = {_OURS: _Entry(raw.direct(server, "model"), own)}
        batches = processes.Batches(file, workload.join, _BATCH_SIZE, _WAIT_MS)
        tritons = {"Triton": batches}
        if workload.join == "group":
            tritons["Triton, padded to the longest"] = batches._replace(join="pad")
        for name, way in tritons.items():
            peer = stack.enter_context(processes.triton(folder / way.join, way))
            entries[name] = _Entry(raw.triton_http(peer.http_port, "model", {}), peer.processes)
        for name, start in {MOSEC: processes.mosec, LITSERVE: processes.litserve}.items():
            peer = stack.enter_context(start(folder, batches))
            entries[name] = _Entry(raw.bare_http(peer.http_port), peer.processes)
        yield entries


def _race(
    workload: _Workload, entries: dict[str, _Entry], rounds: int
) -> tuple[dict[str, float], dict[str, Times], dict[str, float]]:
    """Each one's calls a second, times, and milliseconds of CPU for a call."""
    with torch.inference_mode():
        expected = [workload.network(x).numpy().ravel() for x in workload.inputs]

    def is_right(index: int, buffer: bytearray, length: int) -> bool:
        answer = np.frombuffer(buffer[length - expected[index].nbytes : length], np.float32)
        return bool(np.abs(answer - expected[index]).max() < 1e-3)

    def turn(name: str, calls: int) -> tuple[list[float], float, float]:
        protocol = entries[name].protocol
        own = entries[name].processes()
        requests = [protocol.request(x.numpy()) for x in workload.inputs]
        # LitServe polls its queue while it is idle, which would take CPU from the others.
        idle = [] if name == LITSERVE else entries[LITSERVE].processes()
        with _suspended(idle), raw.connected(protocol, _CALLERS, expected[0].nbytes) as callers:
            before = running.cpu_seconds(own)
            started = time.perf_counter()
            taken = callers.run(requests, is_right, calls=calls)
            rate = len(taken) / (time.perf_counter() - started)
            return taken, rate, (running.cpu_seconds(own) - before) / len(taken) * 1e3

    for name in entries:
        turn(name, workload.warmup if name == _OURS else min(workload.warmup, 64))
    results: dict[str, list[tuple[list[float], float, float]]] = {name: [] for name in entries}
    for name in turns(list(entries), rounds):
        results[name].append(turn(name, workload.calls))
    rates = {n: statistics.median(rate for _, rate, _ in r) for n, r in results.items()}
    times = {n: Times.of([t for taken, _, _ in r for t in taken]) for n, r in results.items()}
    spent = {n: statistics.median(cpu for _, _, cpu in r) for n, r in results.items()}
    return rates, times, spent


@contextlib.contextmanager
def _suspended(group: list[psutil.Process]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for process in group:
            process.suspend()
            stack.callback(process.resume)
        yield
