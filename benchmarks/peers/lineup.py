"""The contenders. Each one's server is started and warmed up when a section first asks for it."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import tritonclient.grpc
import tritonclient.http

import tensorferry
from benchmarks import stubs
from benchmarks.archiver import archive
from benchmarks.certificates import tls_settings
from benchmarks.peers import callers, processes
from benchmarks.peers.measure import Connect, warm_up
from benchmarks.timing import WARMUP_CALLS

ONE_HOST = "tensorferry, one host"
TCP = "tensorferry, TCP"
TLS = "tensorferry, TCP with TLS"
ASYNC_ONE_HOST = "tensorferry, async, one host"
ASYNC_TCP = "tensorferry, async, TCP"
GRPC = "tensorferry, gRPC"
SHARED = "tensorferry on TorchServe, shared memory"
WIRE = "tensorferry on TorchServe"
FLOOR = "TorchServe, bare bytes"
TRITON_SHARED = "Triton, shared memory"
TRITON_GRPC = "Triton, gRPC"
TRITON_HTTP = "Triton, HTTP"
MOSEC = "mosec"
SOCKET = "A bare socket"
NATIVE_BARE = "Native, bare bytes"
NATIVE_STUB = "Native, TensorHandler"
STOCK_STUB = "TorchServe, TensorHandler"
TEXT = "tolist + literal_eval"

WIRE_PEERS = (TRITON_GRPC, TRITON_HTTP, MOSEC)
PEERS = (TRITON_SHARED, *WIRE_PEERS)
ASYNC = (ASYNC_ONE_HOST, ASYNC_TCP)
SERVERS = (ONE_HOST, TCP, TLS, *ASYNC, GRPC, SHARED, WIRE, FLOOR, *PEERS)

# With direct=True, a call fails where it would otherwise fall back to gRPC.
CLIENT_OPTIONS: dict[str, dict[str, Any]] = {
    ONE_HOST: {},
    TCP: {"shared_memory": False, "direct": True},
    TLS: {"shared_memory": False, "direct": True},
    ASYNC_ONE_HOST: {},
    ASYNC_TCP: {"shared_memory": False, "direct": True},
    GRPC: {"shared_memory": False, "direct": False},
    SHARED: {"shared_memory": True, "direct": False},
    WIRE: {"shared_memory": False, "direct": False},
}
HANDLERS = Path(__file__).parents[1] / "handlers"

_ON_TORCHSERVE = (SHARED, WIRE, FLOOR, STOCK_STUB)
_WARMUP_CALLS_WITHOUT_JVM = 500


class Lineup:
    """What it starts ends with `stack`."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder = folder
        self._stack = stack
        self._warm: dict[str, Connect] = {}
        self.clients: dict[str, tensorferry.Client] = {}

    def contenders(self, names: Iterable[str]) -> dict[str, Connect]:
        return {name: self._warmed_up(name) for name in names}

    def server_of(self, name: str) -> tensorferry.Server:
        if name in _ON_TORCHSERVE:
            return self._torchserve
        return self._secure if name == TLS else self._native

    def old_ways(self) -> Callable[[bytes], bytes]:
        """Fetches the 348 KB reply from TorchServe, in the format that it is given."""
        fetch = self._stack.enter_context(stubs.stock_stub(self._torchserve, self._stubs))
        return lambda form: fetch("old_ways", {"format": form})

    def _warmed_up(self, name: str) -> Connect:
        if name not in self._warm:
            self._warm[name] = self._connect(name)
            calls = WARMUP_CALLS if name in _ON_TORCHSERVE else _WARMUP_CALLS_WITHOUT_JVM
            warm_up(self._warm[name], calls)
        return self._warm[name]

    def _connect(self, name: str) -> Connect:
        if name in ASYNC:
            return functools.partial(callers.ours_async, self._native, CLIENT_OPTIONS[name])
        if name in CLIENT_OPTIONS:
            client = self.server_of(name).client(**CLIENT_OPTIONS[name])
            self.clients[name] = self._stack.enter_context(client)
            return functools.partial(callers.ours, client)
        if name in (FLOOR, NATIVE_BARE):
            return functools.partial(callers.bare_stub, self.server_of(name), self._stubs)
        if name in (STOCK_STUB, NATIVE_STUB):
            return functools.partial(callers.tensor_stub, self.server_of(name), self._stubs)
        if name == MOSEC:
            port = self._stack.enter_context(processes.mosec(self.folder))
            return functools.partial(callers.mosec, port)
        if name == SOCKET:
            port = self._stack.enter_context(processes.bare_socket(self.folder))
            return functools.partial(callers.bare_socket, port)
        grpc_port, http_port = self._triton
        triton: dict[str, Connect] = {
            TRITON_SHARED: functools.partial(callers.triton_shared, grpc_port),
            TRITON_GRPC: functools.partial(callers.triton, tritonclient.grpc, grpc_port),
            TRITON_HTTP: functools.partial(callers.triton, tritonclient.http, http_port),
        }
        return triton[name]

    @functools.cached_property
    def _archives(self) -> list[Path]:
        names = "ramp", "bare_ramp", "old_ways"
        return [archive(self.folder, name, HANDLERS / f"{name}.py") for name in names]

    @functools.cached_property
    def _stubs(self) -> tuple[ModuleType, ModuleType]:
        return stubs.generate(self.folder)

    @functools.cached_property
    def _native(self) -> tensorferry.Server:
        return self._stack.enter_context(tensorferry.serve(*self._archives[:2], engine="native"))

    @functools.cached_property
    def _secure(self) -> tensorferry.Server:
        tls = tls_settings(self.folder, "127.0.0.1")
        server = tensorferry.serve(self._archives[0], engine="native", settings=tls)
        return self._stack.enter_context(server)

    @functools.cached_property
    def _torchserve(self) -> tensorferry.Server:
        return self._stack.enter_context(tensorferry.serve(*self._archives, engine="torchserve"))

    @functools.cached_property
    def _triton(self) -> tuple[int, int]:
        return self._stack.enter_context(processes.triton(self.folder))
