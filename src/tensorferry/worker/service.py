"""An archive's handler, loaded and called by TorchServe's own Python code, with no frontend."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import logging
import os
import struct
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from ts.context import RequestProcessor

from tensorferry.errors import Error
from tensorferry.files.mar import MANIFEST
from tensorferry.interop.fields import JSON, Field, fields_in
from tensorferry.protocol import calls, ids
from tensorferry.protocol.calls import Failure, Model, Response
from tensorferry.protocol.triton import OWN_FORMATS, PADDING_HEADER
from tensorferry.wire.memory import keep_freed_memory
from tensorferry.wire.signature import Signature
from tensorferry.worker import arrival, log, ts_internals
from tensorferry.worker.context import new_metrics
from tensorferry.worker.host import Headers, WorkerHost
from tensorferry.worker.intermediate import STREAM_HEADER
from tensorferry.worker.jobs import Job

_NUMBER = struct.Struct("!i")
_Entry = tuple[Job, Sequence[Field]]


class Service:
    """Runs one handler, and has the process to itself, as a TorchServe worker does."""

    host: WorkerHost

    def __init__(
        self,
        model: Model,
        folder: Path,
        gpu_id: int | None,
        no_sharing: str | None,
        *,
        notes_steps: bool = False,
        call_model: Callable[..., Any] | None = None,
    ) -> None:
        """`call_model` takes the job that is being answered, if any, and the hook's arguments."""
        self._call_model = call_model
        self._notes_steps = notes_steps
        self._host_for = functools.partial(WorkerHost, model=model, no_sharing=no_sharing)
        self._model = model
        self._limits = model.limits
        # TorchServe's BaseHandler imports ONNX Runtime, which would send reports to its makers.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        keep_freed_memory()
        # TorchServe logs each metric for its Java frontend, which is absent here.
        logging.getLogger("ts.metrics").setLevel(logging.WARNING)
        metrics = new_metrics(model.name, model.metrics_config)
        logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO, force=True)
        manifest = json.loads((folder / MANIFEST).read_bytes())["model"]
        self._service = ts_internals.Loader(self._wrapped).load(
            model.name,
            str(folder),
            model.handler or manifest["handler"],
            gpu_id,
            model.batch_size,
            model.envelope or manifest.get("envelope") or None,
            model.limits_image_pixels,
            metrics,
        )
        self._service.set_cl_socket(self)
        self._service.context.cl_socket = self
        if self.host.is_used:
            self.host.adopt(self._service)
        arrival.keep_probes_apart(self._service, is_ours=lambda: self.host.is_used)

    def mode(self) -> contextlib.AbstractContextManager[object]:
        """What `predict` has to run in. A worker enters it once for all its calls."""
        return torch.inference_mode() if self.host.runs_batches else contextlib.nullcontext()

    def predict(self, jobs: Sequence[Job]) -> None:
        batch = []
        for job in jobs:
            try:
                if job.encoding == calls.TRITON_ABOUT:
                    self._describe_for_triton(job)
                else:
                    batch.append((job, self._fields_of(job)))
            except Failure as failure:
                job.send(failure)
        if batch and self.host.runs_batches:
            self.host.run(batch)
            return
        for part in _without_repeated_ids([each for each in batch if _is_prediction(each[0])]):
            part[0][0].flush()
            self._call_handle(part)
        for each in batch:
            if not _is_prediction(each[0]):
                each[0].flush()  # the earlier replies must not wait for this one
                self._call_handle([each])

    # A handler that streams writes to its frontend's socket. These two methods stand in for it.

    def sendall(self, frame: bytes) -> None:
        self._deliver(frame, is_final=False)

    def sendmsg(self, pieces: Sequence[bytes]) -> int:
        self.sendall(frame := b"".join(pieces))
        return len(frame)

    def _wrapped(self, handle: Any, initialize: Any) -> ts_internals.EntryPoints:
        """Put a host into the context before the handler sees it."""

        def handle_batch(data: Any, context: Any) -> Any:
            headers = [request.get_request_properties() for request in context.request_processor]
            context.request_processor = [_Request(Headers(each)) for each in headers]
            return handle(data, context)

        def initialize_with_host(context: Any) -> None:
            host = self.host = context.tensorferry_host = self._host_for(context)
            context.tensorferry_notes_steps = self._notes_steps
            if call_model := self._call_model:
                context.tensorferry_call_model = lambda *call: call_model(host.job_in_hook(), *call)
            try:
                initialize(context)
            except SystemExit as cause:
                raise Error(f"the handler called sys.exit({cause.code!r})") from cause
            # Another handler may keep a TensorHandler inside it, and has to get every call.
            if host.is_used and getattr(handle, "__self__", None) is not host.runner.handler:
                host.runs_batches = False

        return handle_batch, initialize_with_host

    def _fields_of(self, job: Job) -> list[Field]:
        if job.encoding == calls.STREAM and not self.host.is_used:
            raise calls.from_handler("only a TensorHandler can stream; use predict", 400)
        if job.state is not None and not self.host.is_used:
            raise calls.from_handler("only a TensorHandler has sessions", 400)
        if job.encoding == calls.TRITON and not self.host.is_used:
            raise calls.from_handler(OWN_FORMATS, 501)
        if PADDING_HEADER in job.headers:
            job.headers = headers = dict(job.headers)
            job.body = job.body[int(headers.pop(PADDING_HEADER)) :]
        return fields_in(job.encoding, job.body, job.headers.get("content-type", ""), job.query)

    def _describe_for_triton(self, job: Job) -> None:
        """No handler sees this question, as it could fail the other calls of its batch."""
        if self.host.is_used:
            self.host.run([(job, [])])
            return
        from tensorferry.interop.triton import signatures  # which most workers never need

        if job.headers["url_path"].split("/")[3:] == ["config"]:
            document = signatures.config(self._model.name, Signature())
        else:
            document = signatures.metadata(self._model.name, self._model.version, Signature())
        job.send(Response(job.place(json.dumps(document).encode())))

    def _call_handle(self, batch: Sequence[_Entry]) -> None:
        self.host.jobs = {job.id: job for job, _ in batch}
        requests = [
            {
                "requestId": job.id.encode(),
                "parameters": list(map(_parameter, fields)),
                "headers": [
                    {"name": name.encode(), "value": text.encode()}
                    for name, text in job.headers.items()
                ],
            }
            for job, fields in batch
        ]
        try:
            self._deliver(self._service.predict(requests), is_final=True)
        except Exception as cause:  # TorchServe's worker would end, as on a header that is no text
            log.write("the handler's reply could not be sent", cause)
            for job in self.host.jobs.values():
                job.send(calls.from_handler("Prediction failed", 503))
        finally:
            self.host.jobs = {}

    def _deliver(self, frame: bytes, *, is_final: bool) -> None:
        """Read what TorchServe's `create_predict_response` has written."""
        data = _FrameParts(frame)
        limit = self._limits.large_response if self.host.is_used else self._limits.response
        batch_status = data.number()
        message = data.text()
        while not data.is_at_end():
            job = self.host.jobs[data.text()]
            content_type = data.text()
            status = data.number()
            _phrase = data.text()
            headers = {ids.HEADER: job.id}
            headers |= {"content-type": content_type} if content_type else {}
            headers |= {data.text().lower(): data.text() for _ in range(data.number())}
            headers.pop(STREAM_HEADER, None)
            body = data.blob()
            if batch_status != 200:
                job.send(calls.from_handler(message, batch_status))
            elif len(body) > limit:
                job.send(calls.too_large("response", limit))
            else:
                job.send(Response(job.place(body, is_final=is_final), status, headers, is_final))
        if not is_final and all(job.has_left() for job in self.host.jobs.values()):
            raise ConnectionAbortedError("every caller of this batch has left")


class _FrameParts:
    def __init__(self, frame: bytes) -> None:
        self._rest = memoryview(frame)

    def is_at_end(self) -> bool:
        return len(self._rest) <= _NUMBER.size

    def number(self) -> int:
        return int(_NUMBER.unpack(self._take(_NUMBER.size))[0])

    def blob(self) -> memoryview:
        return self._take(self.number())

    def text(self) -> str:
        return str(self.blob(), "utf-8")

    def _take(self, size: int) -> memoryview:
        part, self._rest = self._rest[:size], self._rest[size:]
        return part


class _Request(RequestProcessor):  # type: ignore[misc]
    """`create_predict_response` garbles a status phrase or a content type that is not ASCII."""

    def get_response_status_phrase(self) -> None:
        return None  # HTTP's usual phrase is sent

    def add_response_property(self, key: str, value: str) -> None:
        if key == "content-type" and isinstance(value, str):
            value = value.encode("ascii", "replace").decode()
        super().add_response_property(key, value)


def _without_repeated_ids(batch: Sequence[_Entry]) -> list[list[_Entry]]:
    """TorchServe's code tells replies apart by their ids, and many handlers keep state by them."""
    parts: dict[int, list[_Entry]] = {}
    seen: collections.Counter[str] = collections.Counter()
    for job, fields in batch:
        parts.setdefault(seen[job.id], []).append((job, fields))
        seen[job.id] += 1
    return list(parts.values())


def _is_prediction(job: Job) -> bool:
    """BaseHandler reads these headers of a batch's first request, and takes them for all."""
    return "True" not in (job.headers.get("explain"), job.headers.get("describe"))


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
