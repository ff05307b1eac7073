"""Warmup, batching, and what serving adds to a real model. Exits 1 if a target is missed."""

from __future__ import annotations

import contextlib
import functools
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

import tensorferry
from benchmarks import running
from benchmarks.networks import Convolutions, perceptron
from benchmarks.page import Target, figure, table, write_section
from benchmarks.timing import race, seconds, throughput
from tensorferry.wire.memory import keep_freed_memory

IMAGE = torch.rand(1, 3, 224, 224)
RESNET = "microsoft/resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STARTS = 5  # a first request happens once for each start
PATHS = {"The direct protocol": True, "gRPC": False}  # the client's `direct`


def first_request(store: Path) -> bool:
    network = Convolutions().eval()
    scripted = torch.jit.script(network)
    pack = functools.partial(tensorferry.pack, store=store, progress=False)
    archives = {
        "TorchScript": pack(scripted, name="script", examples=[IMAGE]),
        "torch.compile": pack(network, name="compiled", examples=[IMAGE], compile=True),
        "TorchScript, packed without an example": pack(scripted, name="cold"),
    }
    expected = network(IMAGE)
    rows = []
    worst = {}
    for name, archive in archives.items():
        firsts = []
        steadies = []
        for _ in range(STARTS):
            with tensorferry.serve(archive) as server, server.client() as client:
                client.wait_ready(archive.stem)
                call = functools.partial(client.predict, archive.stem, IMAGE)
                firsts.append(seconds(call) * 1e3)
                steadies.append(statistics.median(seconds(call) for _ in range(200)) * 1e3)
                torch.testing.assert_close(call(), expected)
        ratios = [first / steady for first, steady in zip(firsts, steadies, strict=True)]
        worst[name] = max(ratios)
        medians = (figure(statistics.median(times)) for times in (firsts, steadies))
        rows.append([name, *medians, f"{worst[name]:.2f}"])
    header = ["Model", "First call, ms", "Later calls, ms", "Worst ratio"]
    targets = (
        Target(f"first request within 2x, {name}", f"{worst[name]:.2f}x", worst[name] <= 2)
        for name in ("TorchScript", "torch.compile")
    )
    return write_section("first_request", table(header, rows), targets)


def batching(store: Path) -> bool:
    network = perceptron()
    rows = torch.rand(8, 1, 2048)
    expected = network(rows)
    archives = [
        tensorferry.pack(
            network, name=f"of{n}", examples=[rows[0]], batch_size=n, store=store, progress=False
        )
        for n in (1, 8)
    ]
    with tensorferry.serve(archives[0]) as single, tensorferry.serve(archives[1]) as batched:
        servers = {"of1": single, "of8": batched}
        clients = {(m, d): s.client(direct=d) for d in PATHS.values() for m, s in servers.items()}

        def connect(
            way: tuple[str, bool], caller: int
        ) -> contextlib.nullcontext[Callable[[], None]]:
            def call() -> None:
                answer = clients[way].predict(way[0], rows[caller])
                if not torch.allclose(answer, expected[caller], atol=1e-5):
                    sys.exit(f"{way} gave a wrong answer")

            return contextlib.nullcontext(call)

        rounds = [
            [throughput(functools.partial(connect, way), 8, 3) for way in clients] for _ in range(5)
        ]
    rates = dict(zip(clients, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    lines = []
    targets = []
    for path, direct in PATHS.items():
        alone = rates["of1", direct]
        shared = rates["of8", direct]
        lines.append([path, f"{alone:.0f}", f"{shared:.0f}"])
        claim = f"{path}: 8 callers gain 2x from batching"
        targets.append(Target(claim, f"{shared / alone:.2f}x", shared >= 2 * alone))
    header = ["Calls a second", "Without batching", "With batching"]
    return write_section("batching", table(header, lines), targets)


def padding(store: Path) -> bool:
    """192 texts of 3 to 200 words, most of them short, from 16 callers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    draw = random.Random(0)
    words = [
        "the",
        "ferry",
        "crosses",
        "a",
        "wide",
        "river",
        "every",
        "morning",
        "and",
        "it",
        "rains",
        "on",
        "deck",
    ]
    lengths = [round(3 * (200 / 3) ** draw.random()) for _ in range(192)]
    texts = [" ".join(draw.choices(words, k=length)) for length in lengths]
    requests = [dict(tokenizer(text, return_tensors="pt")) for text in texts]
    pack = functools.partial(
        tensorferry.pack, MINILM, name="minilm", examples=requests[:1], progress=False
    )
    of1 = pack(store=store / "of1")
    of16 = pack(store=store / "of16", batch_size=16, pad=dict.fromkeys(requests[0], 0))
    model = transformers.AutoModel.from_pretrained(MINILM)
    expected = [dict(model(**request)) for request in requests]

    def cpu_seconds(server: tensorferry.Server) -> float:
        processes = running.processes(server)
        with server.client() as client, ThreadPoolExecutor(16) as pool:
            before = running.cpu_seconds(processes)
            replies = list(pool.map(functools.partial(client.predict, "minilm"), requests))
            after = running.cpu_seconds(processes)
        torch.testing.assert_close(replies, expected, rtol=0, atol=1e-4)
        return after - before

    with tensorferry.serve(of1) as single, tensorferry.serve(of16) as batched:
        rounds = [(cpu_seconds(single), cpu_seconds(batched)) for _ in range(6)][1:]
    alone, shared = map(statistics.median, zip(*rounds, strict=True))
    header = ["Seconds of CPU", "Without batching", "With padded batches"]
    row = ["The whole server", f"{alone:.2f}", f"{shared:.2f}"]
    ratio = shared / alone
    target = Target("padded batches cost at most 0.9 of none", f"{ratio:.2f}x", ratio <= 0.9)
    return write_section("padding", table(header, [row]), [target])


def resnet(store: Path) -> bool:
    keep_freed_memory()  # as the worker does
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    pack = functools.partial(
        tensorferry.pack, RESNET, examples=[IMAGE], store=store, progress=False
    )
    with (
        tensorferry.serve(pack(name="of8", batch_size=8)) as batched,
        tensorferry.serve(pack(name="of1")) as single,
    ):
        direct = batched.client(direct=True)
        by_grpc = single.client(direct=False)
        ways: dict[str, Callable[[], object]] = {
            "local": lambda: model(IMAGE).logits,
            "The direct protocol": lambda: direct.predict("of8", IMAGE)["logits"],
            "gRPC": lambda: by_grpc.predict("of1", IMAGE)["logits"],
        }
        for way in ways.values():
            torch.testing.assert_close(way(), ways["local"]())
        times = race(ways, dict.fromkeys(ways, 10), rounds=30)
        splits: list[dict[str, float]] = [{} for _ in range(50)]
        for split in splits:
            direct.predict("of8", IMAGE, timing=split)
    stages = ("queue", "decode", "forward", "encode", "transit", "total")
    print({stage: round(statistics.median(s[stage] for s in splits) * 1e3, 2) for stage in stages})
    local = times["local"].median
    rows = [["No server", figure(local), ""]]
    targets = []
    for path, most in zip(PATHS, (1, 3), strict=True):
        added = times[path].median - local
        rows.append([path, figure(times[path].median), f"{added:+.1f}"])
        claim = f"{path}: a lone ResNet-50 call adds at most {most} ms"
        targets.append(Target(claim, f"{added:+.1f} ms", added <= most))
    return write_section("resnet", table(["ResNet-50", "Median ms", "Added"], rows), targets)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (first_request, batching, padding, resnet)}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        results = [parts[name](Path(scratch)) for name in sys.argv[1:] or parts]
    sys.exit(not all(results))
