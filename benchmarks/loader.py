"""A handler driven through TorchServe's own Python loader and service, with no Java."""

from __future__ import annotations

import importlib
import io
import json
import shutil
import socket
import struct
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tensorferry.archive.trial import load_service
from tensorferry.worker.handler import runner_of


class Worker:
    """`files` are the manifest's: serializedFile, modelFile, configFile, each in `folder`."""

    def __init__(
        self, folder: Path, handler: Path, gpu_id: int | None = None, batch: int = 8, **files: str
    ) -> None:
        write_manifest(folder, handler, **files)
        sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        try:
            self._service = load_service(folder, batch, gpu_id)
        finally:
            sys.path.remove(str(folder))
        self.handler: Any = self._service._entry_point.__self__
        self.runner = runner_of(self.handler)

    def connect(self, frontend: socket.socket) -> None:
        self._service.set_cl_socket(frontend)

    def batch(self, *payloads: bytes, headers: Mapping[str, str] | None = None) -> list[bytes]:
        """The replies to one TorchServe batch."""
        sent = [{"name": k.encode(), "value": v.encode()} for k, v in (headers or {}).items()]
        requests = [
            {
                "requestId": f"request-{number}".encode(),
                "headers": sent,
                "parameters": [{"name": "data", "contentType": "", "value": bytearray(payload)}],
            }
            for number, payload in enumerate(payloads)
        ]
        return bodies(io.BytesIO(self._service.predict(requests)), len(payloads))


def write_manifest(folder: Path, handler: Path, **files: str) -> str:
    """Make the folder an unpacked archive. Returns the name of the handler's copy in it."""
    name = f"handler_{uuid.uuid4().hex}.py"  # imports are cached by name
    shutil.copy(handler, folder / name)
    (folder / "MAR-INF").mkdir(exist_ok=True)
    manifest = {"model": {"modelName": "model", "handler": name, **files}}
    (folder / "MAR-INF" / "MANIFEST.json").write_text(json.dumps(manifest))
    return name


def bodies(frame: BinaryIO, count: int) -> list[bytes]:
    """Reads the frame that a worker sends to the frontend."""

    def number() -> int:
        return int(struct.unpack("!i", frame.read(4))[0])

    def blob() -> bytes:
        return frame.read(number())

    code = number()
    phrase = blob()
    if code != 200:
        raise RuntimeError(f"the whole batch failed: {code} {phrase.decode()}")
    found = []
    for _ in range(count):
        _id = blob()
        _content_type = blob()
        _status = number()
        _phrase = blob()
        for _ in range(2 * number()):
            blob()
        found.append(blob())
    number()  # marks the end
    return found
