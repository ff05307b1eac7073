"""Triton's URLs. TorchServe passes on what follows /predictions/NAME/VERSION/ in a header."""

import contextlib
import functools
import gzip
import json
import re
import urllib.parse
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from tensorferry import __version__
from tensorferry.errors import Error, InvalidInput, ModelNotFound, quoted
from tensorferry.formats import triton
from tensorferry.formats.arrays import flatten
from tensorferry.formats.leaves import leaves
from tensorferry.handler.job import Job
from tensorferry.handler.options import CallOptions
from tensorferry.handler.pipeline import Pipeline
from tensorferry.handler.triton import inputs, metadata
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode
from tensorferry.wire.header import BARE_NAME

_SCALARS = (bytes, str, int, float)  # which Triton has as tensors of shape [1]
_JSON = "application/json"
_MODEL_PATH = re.compile(r"v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(.*))?")
_EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration"]
_ABOUT_THE_SERVER: dict[str, dict[str, Any]] = {
    "v2": {"name": "tensorferry", "version": __version__, "extensions": _EXTENSIONS},
    "v2/health/live": {"live": True},
    "v2/health/ready": {"ready": True},
}
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": functools.partial(gzip.compress, compresslevel=1, mtime=0),
    "deflate": functools.partial(zlib.compress, level=1),
}


class TritonRoutes:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._name = pipeline.handler.context.model_name
        self._version = str(pipeline.handler.manifest["model"].get("modelVersion", "1.0"))

    def is_inference(self, job: Job, path: str) -> bool:
        """If the path asks for anything else, this answers it."""
        signature = self._pipeline.intake.signature
        if model := _MODEL_PATH.fullmatch(path):
            self._check_model(urllib.parse.unquote(model[1]), model[2])
            if model[3] == "infer":
                return True
            answers: dict[str | None, dict[str, Any]] = {
                None: metadata.metadata(self._name, self._version, signature),
                "config": metadata.config(self._name, signature),
                "ready": {"name": self._name, "ready": True},
            }
            answer = answers.get(model[3])
        else:
            answer = _ABOUT_THE_SERVER.get(path)
        if answer is None:
            feature = "shared memory" if "sharedmemory" in path else quoted(path)
            raise InvalidInput(
                f"Triton's {feature} is not supported; health, metadata, config and infer are"
            )
        job.is_question, job.headers = True, {"content-type": _JSON}
        job.settle(json.dumps(answer).encode())
        return False

    def read(self, job: Job, body: memoryview | dict[str, Any], headers: Mapping[str, str]) -> None:
        """`headers` have lower-case names."""
        if isinstance(body, dict):
            request = triton.request_from_json(body)
        else:
            size = headers.get(triton.SIZE_HEADER.lower(), str(len(body))).strip()
            if not re.fullmatch(r"[0-9]{1,18}", size):
                raise InvalidInput(
                    f"expected {triton.SIZE_HEADER} to be a size, got {quoted(size)}"
                )
            request = triton.read_request(body, int(size))
        job.value = inputs.value_of(request.inputs, self._pipeline.intake.signature, self._is_text)
        job.options = CallOptions([output.name for output in request.outputs] or None)
        asked = request._replace(inputs={})
        job.translate = functools.partial(self._write, asked, headers.get("accept-encoding", ""))

    def _write(
        self, request: triton.Request, encodings: str, output: Any
    ) -> tuple[bytes, dict[str, str]]:
        if not request.outputs:
            found = list(leaves(output))
            is_whole = len(found) == 1 and found[0][1] is output
            output = {BARE_NAME: output} if is_whole else dict(found)
        body, json_size = triton.write_response(
            self._name,
            self._version,
            request,
            {name: [v] if isinstance(v, _SCALARS) else v for name, v in output.items()},
            self._pipeline.handler.mapping,
            batched=metadata.has_batch_axis(self._pipeline.intake.signature),
        )
        headers = {triton.SIZE_HEADER: str(json_size)} if json_size else {"content-type": _JSON}
        for encoding in encodings.lower().replace(" ", "").split(","):
            if encoding in _COMPRESSORS:
                return _COMPRESSORS[encoding](body), headers | {"content-encoding": encoding}
        return body, headers

    def _check_model(self, name: str, version: str | None) -> None:
        # Triton's versions are whole numbers, so its 1 is our 1.0.
        if name != self._name or version not in (
            None,
            self._version,
            self._version.removesuffix(".0"),
        ):
            wanted = quoted(name) + (f" version {quoted(version)}" if version else "")
            raise ModelNotFound(
                f"this URL serves {quoted(self._name)} version {quoted(self._version)}, not "
                f"{wanted}; a client's URL is HOST:PORT/predictions/NAME/VERSION"
            )

    def _is_text(self, name: str) -> bool:
        return name in self._text_inputs

    @functools.cached_property
    def _text_inputs(self) -> set[str]:
        """BYTES is both str and bytes. A signature does not say which a list holds; examples do."""
        names = set()
        for example in self._pipeline.handler.examples():
            with contextlib.suppress(Error):
                for name, leaf in leaves(self._pipeline.intake.inputs_of(decode(encode(example)))):
                    if any(isinstance(item, str) for item in flatten(leaf)[1]):
                        names.add(name)
        return names
