"""TorchServe's real worker process behind a small stand-in for its frontend, for want of Java.

It passes `Predictions` on one at a time, which is enough for a client to get its leases. So it
serves to time the direct path, where the frontend takes no part, and nothing else.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import grpc
import ts

from benchmarks.loader import bodies, write_manifest
from tensorferry.client.grpc.envelope import SERVICE
from tensorferry.interop.bounds import Budget
from tensorferry.interop.protobuf import ProtoFields, sized_field

_TS = Path(ts.__file__).parent
_END = struct.pack("!i", -1)
_START_S = 120


@contextlib.contextmanager
def relayed(folder: Path, handler: Path, gpu_id: int | None) -> Iterator[str]:
    """Serves the handler under any name. Gives the address, which is on loopback."""
    module = write_manifest(folder, handler)
    with _worker(folder) as worker:
        load = (
            _blobs(b"model", os.fsencode(folder)) + struct.pack("!i", 1) + _blobs(module.encode())
        )
        gpu = struct.pack("!i", -1 if gpu_id is None else gpu_id)
        worker.write(b"L" + load + gpu + _blobs(b"") + b"\1")
        worker.flush()
        bodies(worker, 0)

        def predictions(request: bytes, context: object) -> bytes:
            worker.write(b"I" + _blobs(b"relayed") + _END)
            for entry in ProtoFields(memoryview(request), Budget()).messages(3):
                worker.write(_blobs(bytes(entry.blob(1)), b"", bytes(entry.blob(2))))
            worker.write(_END + _END)
            worker.flush()
            return b"".join(sized_field(1, *bodies(worker, 1)))

        methods: dict[str, Any] = {"Predictions": grpc.unary_unary_rpc_method_handler(predictions)}
        service = grpc.method_handlers_generic_handler(SERVICE.lstrip("/"), methods)
        server = grpc.server(ThreadPoolExecutor(1), [service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(1).wait()


@contextlib.contextmanager
def _worker(folder: Path) -> Iterator[BinaryIO]:
    # A socket's path is short, so it cannot lie in just any folder.
    with tempfile.TemporaryDirectory(dir="/tmp") as short, socket.socket(socket.AF_UNIX) as link:
        address, log = f"{short}/worker.9000", folder / "worker.log"
        command = [sys.executable, str(_TS / "model_service_worker.py"), "--sock-type=unix"]
        command += [f"--sock-name={address}", f"--metrics-config={_TS / 'configs/metrics.yaml'}"]
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in [str(folder), *sys.path])
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, env={**os.environ, "PYTHONPATH": path}, stdout=output, stderr=output
            )
        try:
            deadline = time.monotonic() + _START_S
            while link.connect_ex(address):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the worker did not start")
                time.sleep(0.05)
            with link.makefile("rwb") as stream:
                yield stream  # type: ignore[misc]
        except Exception:
            print(log.read_text(errors="replace"), file=sys.stderr)
            raise
        finally:
            process.kill()
            process.wait()


def _blobs(*values: bytes) -> bytes:
    return b"".join(struct.pack("!i", len(value)) + value for value in values)
