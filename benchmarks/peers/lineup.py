"""The contenders. Each one's server is started and warmed up when a section first asks for it."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

import tensorferry
from benchmarks import running, stubs
from benchmarks.archiver import archive
from benchmarks.certificates import tls_settings
from benchmarks.peers import callers, processes, raw
from benchmarks.peers.measure import Connect, warm_up
from benchmarks.timing import WARMUP_CALLS

ONE_HOST = "tensorferry, one host"
TCP = "tensorferry, TCP"
TLS = "tensorferry, TCP with TLS"
GRPC = "tensorferry, gRPC"
SHARED = "tensorferry on TorchServe, shared memory"
WIRE = "tensorferry on TorchServe"
FLOOR = "TorchServe, bare bytes"
TRITON_SHARED = "Triton, shared memory"
TRITON_GRPC = "Triton, gRPC"
TRITON_HTTP = "Triton, HTTP"
MOSEC = "mosec"
LITSERVE = "LitServe"
SOCKET = "A bare socket"
TLS_SOCKET = "A bare TLS socket"
BY_TRITON_GRPC = "tensorferry, from tritonclient.grpc"
BY_TRITON_HTTP = "tensorferry, from tritonclient.http"
NATIVE_BARE = "Native, bare bytes"
TEXT = "tolist + literal_eval"

WIRE_PEERS = (TRITON_GRPC, TRITON_HTTP, MOSEC, LITSERVE)
PEERS = (TRITON_SHARED, *WIRE_PEERS)
BEST_PEERS = (TRITON_SHARED, TRITON_GRPC, MOSEC)  # one of them is the fastest in each cell

# With direct=True, a call fails where it would otherwise fall back to gRPC.
CLIENT_OPTIONS: dict[str, dict[str, Any]] = {
    ONE_HOST: {},
    TCP: {"shared_memory": False, "direct": True},
    TLS: {"shared_memory": False, "direct": True},
    GRPC: {"shared_memory": False, "direct": False},
    SHARED: {"shared_memory": True, "direct": False},
    WIRE: {"shared_memory": False, "direct": False},
}
HANDLERS = Path(__file__).parents[1] / "handlers"

_ON_TORCHSERVE = (SHARED, WIRE, FLOOR)
_WARMUP_CALLS_WITHOUT_JVM = 500


class Lineup:
    """What it starts ends with `stack`."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder = folder
        self._stack = stack
        self._warm: dict[str, Connect] = {}

    def contenders(self, names: Iterable[str]) -> dict[str, Connect]:
        return {name: self._warmed_up(name) for name in names}

    def server_of(self, name: str) -> tensorferry.Server:
        if name in _ON_TORCHSERVE:
            return self._torchserve
        return self._secure if name == TLS else self._native

    def processes_of(self, name: str) -> list[psutil.Process]:
        """Those of its server. Of ours, the first is the front."""
        if name in PEERS:
            return self._peer(name).processes()
        return running.processes(self.server_of(name))

    def protocol(self, name: str, kind: str) -> raw.Protocol:
        """For a reply or an echo, without the row's own client."""
        if name == TCP:
            return raw.direct(self._native, "ramp")
        if name == BY_TRITON_HTTP:
            port = running.port(self._native.http_address)
            return raw.triton_http(port, "ramp", running.authorization(self._native))
        port = self._peer(name).http_port
        return raw.triton_http(port, kind, {}) if name == TRITON_HTTP else raw.bare_http(port)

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
        if name in CLIENT_OPTIONS:
            client = self.server_of(name).client(**CLIENT_OPTIONS[name])
            return functools.partial(callers.ours, self._stack.enter_context(client))
        if name in (FLOOR, NATIVE_BARE):
            return functools.partial(callers.bare_stub, self.server_of(name), self._stubs)
        if name in (MOSEC, LITSERVE):
            return functools.partial(callers.mosec, self._peer(name).http_port)
        if name == SOCKET:
            port = self._stack.enter_context(processes.bare_socket(self.folder))
            return functools.partial(callers.bare_socket, port, None)
        if name == TLS_SOCKET:
            files = self._tls["certificate_file"], self._tls["private_key_file"]
            port = self._stack.enter_context(processes.bare_socket(self.folder, *files))
            return functools.partial(callers.bare_socket, port, self.folder / "ca.pem")
        return self._triton_client(name)

    def _triton_client(self, name: str) -> Connect:
        if name == TRITON_SHARED:
            return functools.partial(callers.triton_shared, self._triton.grpc_port)
        if name == TRITON_GRPC:
            return functools.partial(callers.triton, "grpc", self._triton.grpc_port, None)
        if name == TRITON_HTTP:
            return functools.partial(callers.triton, "http", self._triton.http_port, None)
        protocol, address = {
            BY_TRITON_GRPC: ("grpc", self._native.address),
            BY_TRITON_HTTP: ("http", self._native.http_address),
        }[name]
        key = running.authorization(self._native)
        return functools.partial(callers.triton, protocol, running.port(address), key)

    def _peer(self, name: str) -> processes.Peer:
        if name == MOSEC:
            return self._mosec
        return self._litserve if name == LITSERVE else self._triton

    @functools.cached_property
    def ramp(self) -> Path:
        return archive(self.folder, "ramp", HANDLERS / "ramp.py")

    @functools.cached_property
    def _archives(self) -> list[Path]:
        names = "bare_ramp", "old_ways"
        return [self.ramp, *(archive(self.folder, name, HANDLERS / f"{name}.py") for name in names)]

    @functools.cached_property
    def _tls(self) -> dict[str, object]:
        return tls_settings(self.folder, "127.0.0.1")

    @functools.cached_property
    def _stubs(self) -> tuple[ModuleType, ModuleType]:
        return stubs.generate(self.folder)

    @functools.cached_property
    def _native(self) -> tensorferry.Server:
        return self._stack.enter_context(tensorferry.serve(*self._archives[:2], engine="native"))

    @functools.cached_property
    def _secure(self) -> tensorferry.Server:
        server = tensorferry.serve(self.ramp, engine="native", settings=self._tls)
        return self._stack.enter_context(server)

    @functools.cached_property
    def _torchserve(self) -> tensorferry.Server:
        return self._stack.enter_context(tensorferry.serve(*self._archives, engine="torchserve"))

    @functools.cached_property
    def _triton(self) -> processes.Peer:
        return self._stack.enter_context(processes.triton(self.folder))

    @functools.cached_property
    def _mosec(self) -> processes.Peer:
        return self._stack.enter_context(processes.mosec(self.folder))

    @functools.cached_property
    def _litserve(self) -> processes.Peer:
        return self._stack.enter_context(processes.litserve(self.folder))
