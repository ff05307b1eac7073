"""What it costs to serve from a GPU. It needs no Java. Exits 3 if a target is missed.

With `--rehearse`, the same code runs briefly on the CPU, where its figures mean nothing and
are not judged.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import tensorferry
from benchmarks.archiver import archive
from benchmarks.loader import Worker
from benchmarks.networks import resnet50
from benchmarks.timing import race, verdict
from tensorferry import decode, encode
from tensorferry.protocol.segments import Segment, data_of
from tensorferry.runner import devices
from tensorferry.runner.request import Request
from tensorferry.wire.encoder import Message

HANDLERS = Path(__file__).parent / "handlers"
MIB = 2**20
TARGET_SHARE = 0.9
TARGET_FROM = 4 * MIB
MISSED_TARGET = 3  # as an exit status; a crash gives 1


class Scale(NamedTuple):
    gpu_id: int | None
    sizes: tuple[int, ...]  # of a tensor, in bytes
    rounds: int
    calls: int  # in each round
    image_side: int


FULL = Scale(0, (348_160, 4 * MIB, 16 * MIB, 64 * MIB), rounds=10, calls=10, image_side=224)
REHEARSAL = Scale(None, (2**10, 4 * MIB), rounds=1, calls=1, image_side=32)


def device_to_reply(folder: Path, scale: Scale) -> list[bool]:
    """From a model's output on the device to a reply, against torch's fastest copy."""
    runner = _doubling(folder, scale).runner
    device = runner.handler.device
    request = Request("timed", runner.events)  # which is made as it arrives, before the model runs

    def reply_of(output: torch.Tensor, segment_for: devices.SegmentFor | None = None) -> Message:
        """The steps of `Runner.run` that follow `finish`."""
        reply = request.message_for(output)
        runner.transfer.to_host(reply, snapshot=False, segment_for=segment_for)
        runner.transfer.wait()
        return reply

    def ways_for(output: torch.Tensor) -> dict[str, Callable[[], object]]:
        pinned = torch.empty(output.shape, pin_memory=output.is_cuda)
        size = reply_of(output).size
        segment = Segment(size)

        def straight() -> None:
            reply_of(output, lambda _: segment.mapping).write_into(segment.data)

        for _ in range(2):  # the second pins the segment
            segment.data[:] = bytes(size)
            straight()
            torch.testing.assert_close(decode(segment.data), output.cpu(), rtol=0, atol=0)
        if output.is_cuda and not torch.from_numpy(data_of(segment.mapping)).is_pinned():
            print(f"CUDA did not pin the segment for {_named(output.nbytes)}", file=sys.stderr)
        return {
            "Bare pinned copy": lambda: pinned.copy_(output),  # which waits for it
            "Reply, straight into a segment": straight,
            "Through a buffer into a segment": lambda: reply_of(output).write_into(segment.data),
            "Ready for a socket": lambda: reply_of(output).pieces(),
            "`.cpu()`": output.cpu,
        }

    shares: dict[int, float] = {}
    for size in scale.sizes:
        ways = ways_for(torch.rand(size // 4, device=device))
        if not shares:
            against = "Added to the bare copy, in µs", "Share of its speed"
            _heading("Device to reply, in ms", "Tensor", *ways, *against)
        race(ways, dict.fromkeys(ways, 3), rounds=1)
        times = [
            t.median for t in race(ways, dict.fromkeys(ways, scale.calls), scale.rounds).values()
        ]
        shares[size] = times[0] / times[1]
        added = f"{(times[1] - times[0]) * 1000:+.1f}"
        _row(_named(size), *(f"{ms:.3f}" for ms in times), added, f"{shares[size]:.0%}")
    return [] if scale.gpu_id is None else judged(shares)


def judged(shares: dict[int, float]) -> list[bool]:
    print()
    claim = f"device to segment has {TARGET_SHARE:.0%} of a bare pinned copy's speed"
    return [
        verdict(f"{claim}, {_named(size)}", f"{share:.1%}", share >= TARGET_SHARE)
        for size, share in shares.items()
        if size >= TARGET_FROM
    ]


def whole_batches(folder: Path, scale: Scale) -> list[bool]:
    """Through the handler, there and back: pinned, non-blocking copies against plain ones."""
    with mock.patch.dict(os.environ, TS_MAX_RESPONSE_SIZE=str(2**28)):
        workers = {"pinned": _doubling(folder, scale)}
        with mock.patch.object(devices, "transfer_for", devices.Transfer):
            workers["plain"] = _doubling(folder, scale)
    _heading("A batch through the handler, in ms", "Tensor", "Requests", "Pinned", "Plain", "Ratio")
    for size in scale.sizes:
        tensor = torch.rand(1, size // 4)
        for count in (1, 4):
            payloads = [encode(tensor)] * count
            runs = {name: functools.partial(w.batch, *payloads) for name, w in workers.items()}
            for run in runs.values():
                torch.testing.assert_close(decode(run()[-1]), tensor * 2, rtol=0, atol=0)
            pinned, plain = (
                t.median for t in race(runs, dict.fromkeys(runs, 2), scale.rounds).values()
            )
            _row(_named(size), count, f"{pinned:.2f}", f"{plain:.2f}", f"{pinned / plain:.2f}")
    return []


@torch.inference_mode()
def resnet(folder: Path, scale: Scale) -> list[bool]:
    """A lone caller's images, from the CPU and back: through the native server, and in process."""
    device = devices.assigned(scale.gpu_id)
    networks = HANDLERS.parent / "networks.py"
    packed = archive(folder, "resnet", HANDLERS / "resnet.py", extra_files=networks)
    with _served(packed, "resnet", scale) as server, server.client(direct=True) as client:
        model = resnet50().to(device)

        def in_process(images: torch.Tensor) -> object:
            return model(images.to(device)).cpu()

        columns = "Images", "In process", "Served", "Added", "Ratio", "Direct calls"
        _heading("ResNet-50, in ms", *columns)
        for rows in (1, 8):
            images = torch.rand(rows, 3, scale.image_side, scale.image_side)
            went_direct: list[float] = []

            def served(images: torch.Tensor = images, log: list[float] = went_direct) -> object:
                timing: dict[str, float] = {}
                answer = client.predict("resnet", images, timing=timing)
                log.append(timing["direct"])
                return answer

            ways: dict[str, Callable[[], object]] = {
                "local": functools.partial(in_process, images),
                "served": served,
            }
            race(ways, dict.fromkeys(ways, scale.calls), rounds=1)
            torch.testing.assert_close(served(), in_process(images), rtol=1e-3, atol=1e-5)
            went_direct.clear()
            times = race(ways, dict.fromkeys(ways, scale.calls), 3 * scale.rounds)
            local = times["local"].median
            direct = times["served"].median
            figures = f"{local:.2f}", f"{direct:.2f}", f"{direct - local:+.2f}"
            share = sum(went_direct) / len(went_direct)
            _row(rows, *figures, f"{direct / local:.2f}", f"{share:.0%}")
    return []


def served_replies(folder: Path, scale: Scale) -> list[bool]:
    """Whole calls to the native server, from a small request to the reply in the caller."""
    packed = archive(folder, "resident", HANDLERS / "resident.py")
    with (
        _served(packed, "resident", scale) as server,
        server.client() as sharing,
        server.client(shared_memory=False) as by_socket,
    ):
        clients = {"Shared memory": sharing, "Socket": by_socket}
        _heading("A reply through the native server, in ms", "Tensor", *clients)
        for size in scale.sizes:
            ways = {
                name: functools.partial(client.predict, "resident", size)
                for name, client in clients.items()
            }
            race(ways, dict.fromkeys(ways, 5), rounds=1)
            for way in ways.values():
                torch.testing.assert_close(way(), torch.arange(size // 4).float(), rtol=0, atol=0)
            times = race(ways, dict.fromkeys(ways, scale.calls), scale.rounds)
            _row(_named(size), *(f"{t.median:.2f}" for t in times.values()))
    return []


@contextlib.contextmanager
def _served(packed: Path, name: str, scale: Scale) -> Iterator[tensorferry.Server]:
    kind = "cpu" if scale.gpu_id is None else "cuda"
    settings = {"number_of_gpu": int(kind == "cuda"), "max_response_size": 2**28}
    with tensorferry.serve(packed, engine="native", settings=settings) as server:
        used = server.status()[name]["versions"]["1.0"]["devices"]
        if [torch.device(device).type for device in used] != [kind]:
            sys.exit(f"expected the worker to run on {kind}, got {used}")
        yield server


def _doubling(folder: Path, scale: Scale) -> Worker:
    with contextlib.redirect_stdout(None):  # its log would land among the tables
        return Worker(folder, HANDLERS / "double.py", scale.gpu_id)


def _heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    _row(*columns)
    _row("---", *["--:"] * (len(columns) - 1))


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _named(size: int) -> str:
    return f"{size / 1000:.0f} KB" if size % MIB else f"{size // MIB} MiB"


def main(scale: Scale) -> bool:
    """Whether every target is met."""
    verdicts = []
    for part in (device_to_reply, served_replies, resnet, whole_batches):
        with tempfile.TemporaryDirectory() as folder:
            verdicts += part(Path(folder), scale)
    return all(verdicts)


if __name__ == "__main__":
    if sys.argv[1:] == ["--rehearse"]:
        main(REHEARSAL)
    elif torch.cuda.is_available():
        sys.exit(0 if main(FULL) else MISSED_TARGET)
    else:
        sys.exit("torch finds no CUDA device. To try the benchmark's code, give --rehearse.")
