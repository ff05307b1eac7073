"""All the servers, running and warm."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tritonclient.grpc
import tritonclient.http

import tensorferry
from benchmarks import stubs
from benchmarks.archiver import archive
from benchmarks.certificates import tls_settings
from benchmarks.old_readers import BARE, READERS
from benchmarks.peers import callers, processes
from benchmarks.peers.measure import Connect, request
from benchmarks.timing import DIRECT_PORTS, WARMUP_CALLS

ONE_HOST, TCP, TLS = "tensorferry, one host", "tensorferry, TCP", "tensorferry, TCP with TLS"
ASYNC_ONE_HOST, ASYNC_TCP = "tensorferry, async, one host", "tensorferry, async, TCP"
SHARED, WIRE = "tensorferry, Predictions and shared memory", "tensorferry, Predictions"
FLOOR, SOCKET = "TorchServe, bare bytes", "A bare socket"
TRITON_SHARED, TRITON_GRPC, TRITON_HTTP = "Triton, shared memory", "Triton, gRPC", "Triton, HTTP"
RAY = "tensorferry on Ray Serve"
MOSEC, TEXT = "mosec", "tolist + literal_eval"

WIRE_PEERS = (TRITON_GRPC, TRITON_HTTP, MOSEC)
PEERS = (TRITON_SHARED, *WIRE_PEERS)
ASYNC: dict[str, dict[str, Any]] = {ASYNC_ONE_HOST: {}, ASYNC_TCP: {"shared_memory": False}}

HANDLERS = Path(__file__).parents[1] / "handlers"


class Lineup(NamedTuple):
    contenders: dict[str, Connect]
    old_ways: dict[str, Callable[[], object]]  # each fetches and reads the 348 KB reply
    old_sizes: dict[str, int]
    server: tensorferry.Server


@contextlib.contextmanager
def running(folder: Path) -> Iterator[Lineup]:
    archives = [archive(folder, n, HANDLERS / f"{n}.py") for n in ("ramp", "bare_ramp", "old_ways")]
    generated, tls = stubs.generate(folder), tls_settings(folder, "127.0.0.1")
    with (
        tensorferry.serve(*archives, direct_ports=DIRECT_PORTS) as server,
        tensorferry.serve(archives[0], direct_ports=DIRECT_PORTS, settings=tls) as secure,
        processes.triton(folder) as (grpc_port, http_port),
        processes.mosec(folder) as mosec_port,
        processes.bare_socket(folder) as socket_port,
        contextlib.ExitStack() as clients,
    ):

        def ours(server: tensorferry.Server, **options: Any) -> Connect:
            return functools.partial(callers.ours, clients.enter_context(server.client(**options)))

        contenders: dict[str, Connect] = {
            ONE_HOST: ours(server),
            TCP: ours(server, shared_memory=False, direct=True),
            TLS: ours(secure, shared_memory=False, direct=True),
            **{n: functools.partial(callers.ours_async, server, o) for n, o in ASYNC.items()},
            SHARED: ours(server, shared_memory=True, direct=False),
            WIRE: ours(server, shared_memory=False, direct=False),
            FLOOR: functools.partial(callers.floor, server, generated),
            TRITON_SHARED: functools.partial(callers.triton_shared, grpc_port),
            TRITON_GRPC: functools.partial(callers.triton, tritonclient.grpc, grpc_port),
            TRITON_HTTP: functools.partial(callers.triton, tritonclient.http, http_port),
            MOSEC: functools.partial(callers.mosec, mosec_port),
            SOCKET: functools.partial(callers.bare_socket, socket_port),
        }
        for connect in contenders.values():
            with connect(2**22) as call:
                for count in range(WARMUP_CALLS):
                    call(request("echo", 2**22 if count % 100 == 0 else 1024))

        with stubs.stock_stub(server, generated) as fetch:

            def old_reply(name: str) -> bytes:
                return fetch("old_ways", {"format": READERS[name][0]})

            def old_way(name: str) -> object:
                return READERS[name][1](old_reply(name))

            names = [name for name in READERS if name != BARE]
            old_ways: dict[str, Callable[[], object]]
            old_ways = {name: functools.partial(old_way, name) for name in names}
            yield Lineup(contenders, old_ways, {n: len(old_reply(n)) for n in names}, server)
