"""A handler driven through TorchServe's own Python loader and service, with no Java."""

from __future__ import annotations

import importlib
import json
import shutil
import socket
import struct
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorferry.archive.trial import load_service
from tensorferry.hosts.torchserve.handler import runner_of


class Worker:
    """`files` are the manifest's: serializedFile, modelFile, configFile, each in `folder`."""

    def __init__(
        self, folder: Path, handler: Path, gpu_id: int | None = None, batch: int = 8, **files: str
    ) -> None:
        module = f"handler_{uuid.uuid4().hex}"  # imports are cached by name
        shutil.copy(handler, folder / f"{module}.py")
        (folder / "MAR-INF").mkdir(exist_ok=True)
        manifest = {"model": {"modelName": "model", "handler": f"{module}.py", **files}}
        (folder / "MAR-INF" / "MANIFEST.json").write_text(json.dumps(manifest))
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
        return _bodies(memoryview(self._service.predict(requests)), len(payloads))


def _bodies(frame: memoryview, count: int) -> list[bytes]:
    """Reads the frame that a worker sends to the frontend."""

    def number() -> int:
        nonlocal frame
        value, frame = struct.unpack("!i", frame[:4])[0], frame[4:]
        return int(value)

    def blob() -> bytes:
        nonlocal frame
        size = number()
        value, frame = frame[:size], frame[size:]
        return bytes(value)

    code, phrase = number(), blob()
    if code != 200:
        raise RuntimeError(f"the whole batch failed: {code} {phrase.decode()}")
    bodies = []
    for _ in range(count):
        _id, _content_type, _status, _phrase = blob(), blob(), number(), blob()
        for _ in range(2 * number()):
            blob()
        bodies.append(blob())
    return bodies
