"""Starts the real Triton and mosec on loopback, each from its own venv."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

SERVERS = Path(__file__).parent / "servers"
VENVS = Path("build/peers").absolute()
PYTHON = sysconfig.get_python_version()

_TRITON_CONFIG = """
backend: "python"
input [{{ name: "x", data_type: {}, dims: [-1] }}]
output [{{ name: "y", data_type: TYPE_FP32, dims: [-1] }}]
instance_group [{{ kind: KIND_CPU, count: 1 }}]
"""


@contextlib.contextmanager
def triton(folder: Path) -> Iterator[tuple[int, int]]:
    """Gives its gRPC and HTTP ports. Its models are `reply` and `echo`."""
    home = VENVS / f"triton/lib/python{PYTHON}/site-packages/pytriton/tritonserver"
    stub = "triton_python_backend_stub"
    Path(
        shutil.copy(home / "python_backend_stubs" / PYTHON / stub, home / "backends/python")
    ).chmod(0o755)
    for name, dtype in (("reply", "TYPE_INT32"), ("echo", "TYPE_FP32")):
        (folder / "models" / name / "1").mkdir(parents=True)
        (folder / "models" / name / "config.pbtxt").write_text(_TRITON_CONFIG.format(dtype))
        shutil.copy(SERVERS / "triton_model.py", folder / "models" / name / "1" / "model.py")

    grpc_port, http_port = _free_ports(2)
    command = [str(home / "bin/tritonserver"), f"--backend-directory={home / 'backends'}"]
    command += [f"--model-repository={folder / 'models'}", "--allow-metrics=false"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"]
    command += ["--http-address=127.0.0.1", f"--http-port={http_port}"]
    variables = {
        "PATH": f"{VENVS / 'triton/bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    with _running(command, variables, folder / "triton.log", http_port):
        yield grpc_port, http_port


@contextlib.contextmanager
def mosec(folder: Path) -> Iterator[int]:
    [port] = _free_ports(1)
    command = [str(VENVS / "mosec/bin/python"), str(SERVERS / "mosec_server.py")]
    command += ["--address=127.0.0.1", f"--port={port}", f"--path={folder / 'mosec'}"]
    command += [f"--max-request-size={2**28}", "--timeout=60000", "--log-level=warning"]
    with _running(command, {}, folder / "mosec.log", port):
        yield port


@contextlib.contextmanager
def bare_socket(folder: Path) -> Iterator[int]:
    [port] = _free_ports(1)
    command = [sys.executable, str(SERVERS / "socket_server.py"), str(port)]
    with _running(command, {}, folder / "socket.log", port):
        yield port


@contextlib.contextmanager
def _running(
    command: Sequence[str], variables: dict[str, str], log: Path, port: int
) -> Iterator[None]:
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 60
        while not _is_listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]
