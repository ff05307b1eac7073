"""All the servers, running and warm."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import tritonclient.grpc
import tritonclient.http

import tensorferry
from benchmarks import stubs
from benchmarks.archiver import archive
from benchmarks.peers import callers, processes
from benchmarks.peers.measure import Connect, request
from benchmarks.timing import WARMUP_CALLS

SHARED, WIRE, FLOOR = "tensorferry, shared memory", "tensorferry, wire", "TorchServe, bare bytes"
TRITON_SHARED, TRITON_GRPC, TRITON_HTTP = "Triton, shared memory", "Triton, gRPC", "Triton, HTTP"
MOSEC, TEXT = "mosec", "tolist + literal_eval"

HANDLERS = Path(__file__).parents[1] / "handlers"


class Lineup(NamedTuple):
    contenders: dict[str, Connect]
    as_text: Callable[[], object]


@contextlib.contextmanager
def running(folder: Path) -> Iterator[Lineup]:
    archives = [archive(folder, n, HANDLERS / f"{n}.py") for n in ("ramp", "bare_ramp", "old_ways")]
    generated = stubs.generate(folder)
    with (
        tensorferry.serve(*archives) as server,
        server.client(shared_memory=True) as shared,
        server.client(shared_memory=False) as wire,
        processes.triton(folder) as (grpc_port, http_port),
        processes.mosec(folder) as mosec_port,
    ):
        contenders: dict[str, Connect] = {
            SHARED: functools.partial(callers.ours, shared),
            WIRE: functools.partial(callers.ours, wire),
            FLOOR: functools.partial(callers.floor, server, generated),
            TRITON_SHARED: functools.partial(callers.triton_shared, grpc_port),
            TRITON_GRPC: functools.partial(callers.triton, tritonclient.grpc, grpc_port),
            TRITON_HTTP: functools.partial(callers.triton, tritonclient.http, http_port),
            MOSEC: functools.partial(callers.mosec, mosec_port),
        }
        for connect in contenders.values():
            with connect(2**22) as call:
                for count in range(WARMUP_CALLS):
                    call(request("echo", 2**22 if count % 100 == 0 else 1024))

        with stubs.stock_stub(server, generated) as fetch:
            text = functools.partial(fetch, "old_ways", {"format": b"list"})
            yield Lineup(contenders, lambda: torch.tensor(ast.literal_eval(text().decode())))
