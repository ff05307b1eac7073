"""An archive's handler, loaded and called by TorchServe's own Python code, with no frontend."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ts.model_loader import TsModelLoader

from tensorferry.errors import Error
from tensorferry.files.mar import MANIFEST
from tensorferry.hosts import probes
from tensorferry.hosts.attachments import Attachments
from tensorferry.hosts.ray import calls
from tensorferry.hosts.ray.calls import Field, Model, Response
from tensorferry.hosts.torchserve.batches import BatchHost
from tensorferry.hosts.torchserve.context import new_metrics
from tensorferry.hosts.torchserve.frontend.limits import ServerLimits
from tensorferry.hosts.torchserve.streams import STREAM_HEADER
from tensorferry.hosts.torchserve.worker import keep_freed_memory
from tensorferry.interop.media_types import JSON
from tensorferry.protocol import leases
from tensorferry.runner.request import Limit

if TYPE_CHECKING:
    from tensorferry.hosts.ray.replica import Job


class Worker:
    """Runs one handler, and has the process to itself, as a TorchServe worker does."""

    has_lost_device = False

    def __init__(self, model: Model, folder: Path) -> None:
        self.jobs: dict[str, Job] = {}  # those of the running batch, by id
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        keep_freed_memory()
        logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
        # TorchServe logs each metric for its Java frontend, which is absent here.
        logging.getLogger("ts.metrics").setLevel(logging.WARNING)
        handler = json.loads((folder / MANIFEST).read_bytes())["model"]["handler"]
        self._service = _Loader(lambda context: _RayHost(context, model, self)).load(
            model.name,
            str(folder),
            handler,
            0 if ray.get_gpu_ids() else None,  # Ray shows a replica only its own GPU
            model.batch_size,
            metrics_cache=new_metrics(model.name),
        )
        self._service.set_cl_socket(self)
        probes.intercept(self._service)

    def predict(self, jobs: Sequence[Job]) -> None:
        self.jobs = {job.id: job for job in jobs}
        batch = [
            {
                "requestId": job.id.encode(),
                "parameters": [_parameter(field) for field in job.call.fields],
                "headers": [
                    {"name": name.encode(), "value": text.encode()}
                    for name, text in job.call.headers.items()
                ],
            }
            for job in jobs
        ]
        self._deliver(self._service.predict(batch), is_final=True)
        self.jobs = {}

    # A handler that streams writes to its frontend's socket. These two methods stand in for it.

    def sendall(self, frame: bytes) -> None:
        self._deliver(frame, is_final=False)

    def sendmsg(self, pieces: Sequence[bytes]) -> int:
        self.sendall(frame := b"".join(pieces))
        return len(frame)

    def _deliver(self, frame: bytes, *, is_final: bool) -> None:
        """Read what TorchServe's `create_predict_response` has written."""
        data = io.BytesIO(frame)

        def number() -> int:
            return int(struct.unpack("!i", data.read(4))[0])

        def text() -> str:
            return data.read(number()).decode()

        batch_status, message = number(), text()
        while (size := number()) != -1:
            job = self.jobs[data.read(size).decode()]
            content_type, status, _phrase = text(), number(), text()
            headers = {"content-type": content_type} if content_type else {}
            headers |= {text().lower(): text() for _ in range(number())}
            headers.pop(STREAM_HEADER, None)
            response = Response(data.read(number()), status, headers, is_final)
            job.send(response if batch_status == 200 else calls.from_handler(message, batch_status))


class _RayHost(BatchHost):
    """The host that a TensorHandler finds in its context. Other handlers ignore it."""

    def __init__(self, context: Any, model: Model, worker: Worker) -> None:
        request, whole, large = (
            Limit(size, f"over the server's max_{name}_size of {size:,}; raise that setting")
            for name, size in zip(("request", "response", "response"), model.limits)
        )
        super().__init__(context, ServerLimits(whole, large, request), model.batch_delay)
        self._worker = worker

    def start(self) -> None:
        obstacle = "the server runs on Ray, which may take a call to any node"
        self._open_readers(Attachments(obstacle), owns_process=True)
        self._log_ready()

    def device_failed(self) -> None:
        self._worker.has_lost_device = True

    def _lease(self) -> leases.Offer:
        return leases.NoLease("the server runs on Ray, which has no direct path")

    def _watch_caller(self, request_id: str) -> Callable[[], bool]:
        job = self._worker.jobs[request_id]
        return lambda: job.has_left


class _Loader(TsModelLoader):  # type: ignore[misc]
    """Puts a host into the context before the handler sees it."""

    def __init__(self, host_for: Callable[[Any], BatchHost]) -> None:
        self._host_for = host_for

    def _load_default_handler(self, handler: str) -> Any:
        """TorchServe calls this after any ImportError, and would hide that error behind its own."""
        cause = sys.exc_info()[1]
        if not handler.isidentifier() and cause:
            raise cause
        return super()._load_default_handler(handler)

    def _get_class_entry_point(self, *where: Any) -> tuple[Any, Any]:
        return self._wrapped(*super()._get_class_entry_point(*where))

    def _get_function_entry_point(self, *where: Any) -> tuple[Any, Any]:
        return self._wrapped(*super()._get_function_entry_point(*where))

    def _wrapped(self, handle: Any, initialize: Any) -> tuple[Any, Any]:
        def handle_batch(data: Any, context: Any) -> Any:
            for request in context.request_processor:
                request._request_header = _Headers(request._request_header)
            return handle(data, context)

        def initialize_with_host(context: Any) -> None:
            context.tensorferry_host = self._host_for(context)
            try:
                initialize(context)
            except SystemExit as cause:
                raise Error(f"the handler called sys.exit({cause.code!r})") from cause

        return handle_batch, initialize_with_host


class _Headers(dict[str, Any]):
    """Case-insensitive lookup, as Ray lower-cases header names and TorchServe does not."""

    def __missing__(self, name: str) -> Any:
        if name == name.lower():
            raise KeyError(name)
        return self[name.lower()]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _parameter(field: Field) -> dict[str, Any]:
    """Decode a field by its content type, as TorchServe's worker does."""
    value: Any = bytearray(field.value)
    if os.environ.get("TS_DECODE_INPUT_REQUEST", "true") == "true":
        with contextlib.suppress(ValueError, RecursionError):
            if field.content_type == JSON:
                value = json.loads(value.decode())
            elif field.content_type.startswith("text"):
                value = value.decode()
    return {"name": field.name, "contentType": field.content_type, "value": value}
