"""Starts the real Triton, mosec and LitServe on loopback, each from its own venv."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

SERVERS = Path(__file__).parent / "servers"
VENVS = Path("build/peers").absolute()
PYTHON = sysconfig.get_python_version()

_LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1"}
_TRITON_CONFIG = """
backend: "python"
input [{{ name: "x", data_type: {}, dims: [-1] }}]
output [{{ name: "y", data_type: TYPE_FP32, dims: [-1] }}]
instance_group [{{ kind: KIND_CPU, count: 1 }}]
"""
_TRITON_BATCHED_CONFIG = """
backend: "python"
max_batch_size: {}
dynamic_batching {{ max_queue_delay_microseconds: {} }}
input [{{ name: "x", {} }}]
output [{{ name: "y", data_type: TYPE_FP32, dims: [-1] }}]
instance_group [{{ kind: KIND_CPU, count: 1 }}]
"""
_TRITON_IMAGES = "data_type: TYPE_FP32, dims: [3, 224, 224]"
_TRITON_TEXTS = "data_type: TYPE_INT64, dims: [-1], allow_ragged_batch: true"


class Batches(NamedTuple):
    """A model to serve in batches, as servers/batches.py does."""

    model: Path
    join: str
    batch_size: int
    wait_ms: int


class Peer(NamedTuple):
    pid: int
    http_port: int
    grpc_port: int = 0

    def processes(self) -> list[psutil.Process]:
        first = psutil.Process(self.pid)
        return [first, *first.children(recursive=True)]


@contextlib.contextmanager
def triton(folder: Path, batches: Batches | None = None) -> Iterator[Peer]:
    """Its models are `reply` and `echo`, or with `batches`, `model`."""
    home = VENVS / f"triton/lib/python{PYTHON}/site-packages/pytriton/tritonserver"
    stub = "triton_python_backend_stub"
    if not (home / "backends/python" / stub).exists():
        copy = shutil.copy(home / "python_backend_stubs" / PYTHON / stub, home / "backends/python")
        Path(copy).chmod(0o755)
    for name, config in _triton_configs(batches).items():
        (folder / "models" / name / "1").mkdir(parents=True)
        (folder / "models" / name / "config.pbtxt").write_text(config)
        code = SERVERS / ("triton_batched.py" if batches else "triton_model.py")
        shutil.copy(code, folder / "models" / name / "1" / "model.py")

    grpc_port, http_port = _free_ports(2)
    command = [str(home / "bin/tritonserver"), f"--backend-directory={home / 'backends'}"]
    command += [f"--model-repository={folder / 'models'}", "--allow-metrics=false"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"]
    command += ["--http-address=127.0.0.1", f"--http-port={http_port}"]
    variables = {
        "PATH": f"{VENVS / 'triton/bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    variables |= _variables(batches)
    with _running(command, variables, folder / "triton.log", http_port) as pid:
        yield Peer(pid, http_port, grpc_port)


def _triton_configs(batches: Batches | None) -> dict[str, str]:
    if batches is None:
        dtypes = {"reply": "TYPE_INT32", "echo": "TYPE_FP32"}
        return {name: _TRITON_CONFIG.format(dtype) for name, dtype in dtypes.items()}
    x = _TRITON_IMAGES if batches.join == "stack" else _TRITON_TEXTS
    return {"model": _TRITON_BATCHED_CONFIG.format(batches.batch_size, batches.wait_ms * 1000, x)}


@contextlib.contextmanager
def mosec(folder: Path, batches: Batches | None = None) -> Iterator[Peer]:
    [port] = _free_ports(1)
    command = [str(VENVS / "mosec/bin/python"), str(SERVERS / "mosec_server.py")]
    command += ["--address=127.0.0.1", f"--port={port}", f"--path={folder / 'mosec'}"]
    command += [f"--max-request-size={2**28}", "--timeout=120000", "--log-level=warning"]
    with _running(command, _variables(batches), folder / "mosec.log", port) as pid:
        yield Peer(pid, port)


@contextlib.contextmanager
def litserve(folder: Path, batches: Batches | None = None) -> Iterator[Peer]:
    [port] = _free_ports(1)
    command = [str(VENVS / "litserve/bin/python"), str(SERVERS / "litserve_server.py"), str(port)]
    with _running(command, _variables(batches), folder / "litserve.log", port) as pid:
        yield Peer(pid, port)


@contextlib.contextmanager
def bare_socket(folder: Path, *tls_files: object) -> Iterator[int]:
    """Gives its port. `tls_files` are a certificate and its key."""
    [port] = _free_ports(1)
    command = [sys.executable, str(SERVERS / "socket_server.py"), *map(str, (port, *tls_files))]
    with _running(command, _variables(None), folder / f"socket-{port}.log", port):
        yield port


def _variables(batches: Batches | None) -> dict[str, str]:
    settings = batches._asdict() if batches else {}
    variables = {f"BENCH_{name.upper()}": str(value) for name, value in settings.items()}
    return variables | {"PYTHONPATH": str(SERVERS.parents[2]), "OTEL_SDK_DISABLED": "true"}


@contextlib.contextmanager
def _running(
    command: Sequence[str], variables: dict[str, str], log: Path, port: int
) -> Iterator[int]:
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 180
        while not _is_listening(process.pid, port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.2)
        yield process.pid
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _is_listening(pid: int, port: int) -> bool:
    """Looks at the process's own sockets, as another program may have taken the port."""
    with contextlib.suppress(psutil.NoSuchProcess):
        sockets = [s for each in Peer(pid, port).processes() for s in each.net_connections()]
        addresses = [s.laddr for s in sockets if s.status == psutil.CONN_LISTEN]
        if {address[0] for address in addresses if address} - _LOOPBACK:
            raise RuntimeError(f"a peer listens beyond loopback: {addresses}")
        return ("127.0.0.1", port) in addresses
    return False


def _free_ports(count: int) -> list[int]:
    """Below those that the kernel hands out, one of which may be gone once a model has loaded."""
    ports = (port for port in random.sample(range(20_000, 30_000), 100) if _is_free(port))
    return list(itertools.islice(ports, count))


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.socket() as trial:
        trial.bind(("127.0.0.1", port))
        return True
    return False
