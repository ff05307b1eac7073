"""Triton's requests, by gRPC and by HTTP.

TorchServe has none of Triton's URLs, but passes on what follows /predictions/NAME/VERSION/.
"""

from __future__ import annotations

import functools
import gzip
import json
import re
import urllib.parse
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tensorferry.errors import InvalidInput, ModelNotFound, quoted
from tensorferry.interop.arrays import flatten, nest
from tensorferry.interop.bounds import Budget
from tensorferry.interop.triton import bodies as triton
from tensorferry.interop.triton import rpc_bodies, signatures
from tensorferry.interop.triton.server import METADATA
from tensorferry.protocol.triton import (
    PROTOBUF,
    SEQUENCE_HEADER,
    SIZE_HEADER,
    STREAM_INFER,
    YIELDED_HEADER,
)
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Request
from tensorferry.wire.decoder import decode
from tensorferry.wire.pieces import Pieces
from tensorferry.wire.signature import Signature, Spec, flat_specs
from tensorferry.worker.bodies.translation import JSON_HEADERS, FrontendExchange, Translation
from tensorferry.worker.bodies.triton_replies import Replies, by_name
from tensorferry.worker.context import version_of

_SIZE = re.compile("[0-9]{1,18}")
_MODEL_PATH = re.compile(r"v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(.*))?")
_ABOUT_THE_SERVER: dict[str, dict[str, Any]] = {
    "v2": METADATA,
    "v2/health/live": {"live": True},
    "v2/health/ready": {"ready": True},
}
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": functools.partial(gzip.compress, compresslevel=1, mtime=0),
    "deflate": functools.partial(zlib.compress, level=1),
}


class TritonRoutes:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._name = runner.handler.context.model_name
        self._version = version_of(runner.handler.context)
        about = self._name, self._version
        self._http_replies = Replies(runner, functools.partial(triton.response_head, *about))
        self._rpc_replies = Replies(runner, functools.partial(rpc_bodies.response_head, *about))

    def is_inference(self, exchange: FrontendExchange, path: str) -> bool:
        """Whether the path is Triton's infer route. Any other route is answered here."""
        if model := _MODEL_PATH.fullmatch(path):
            self._check_model(urllib.parse.unquote(model[1]), model[2])
            if model[3] == "infer":
                return True
            signature = self._full_signature
            answers: dict[str | None, dict[str, Any]] = {
                None: signatures.metadata(self._name, self._version, signature),
                "config": signatures.config(
                    self._name,
                    signature,
                    yields=self._runner.yields,
                    takes_sequences=bool(self._runner.sessions.refusal),
                ),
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
        exchange.reply_headers = JSON_HEADERS
        exchange.answer_with(json.dumps(answer).encode())
        return False

    def read(
        self,
        exchange: FrontendExchange,
        body: memoryview | dict[str, Any],
        headers: Mapping[str, str],
    ) -> None:
        """`headers` have lower-case names."""
        in_session = SEQUENCE_HEADER in headers
        if isinstance(body, dict):
            request = triton.request_from_json(body, in_session=in_session)
        else:
            size = headers.get(SIZE_HEADER.lower(), str(len(body))).strip()
            if not _SIZE.fullmatch(size):
                raise InvalidInput(f"expected {SIZE_HEADER} to be a size, got {quoted(size)}")
            request = triton.read_request(body, int(size), in_session=in_session)
        self._set_request(exchange, request, headers)

    def read_rpc(
        self, exchange: FrontendExchange, body: memoryview, method: str, headers: Mapping[str, str]
    ) -> None:
        """Read a ModelInferRequest."""
        exchange.request_size = len(body)
        request = rpc_bodies.read_request(body, in_session=SEQUENCE_HEADER in headers)
        asked = self._set_inputs(exchange, request)
        # A streamed call shares no pass. A model that can share one has been seen not to yield.
        if method == STREAM_INFER and not self._runner.batcher.plans:
            exchange.options = exchange.options._replace(values=True)
            exchange.request.wants_stream = True
        exchange.translate = functools.partial(self._write_rpc, asked, exchange.request)

    def read_kserve(
        self,
        exchange: FrontendExchange,
        document: dict[str, Any],
        headers: Mapping[str, str],
        split: Callable[[FrontendExchange, list[Any]], Callable[[Any], list[Any]]],
    ) -> None:
        """Read a request as TorchServe's `kservev2` envelope would.

        That envelope always replies with an id, and ignores the inputs' names. So if the names are
        not the model's, each input runs as one instance, and its output gets the input's name.
        """
        request = triton.request_from_json(document, in_session=SEQUENCE_HEADER in headers)
        request = request._replace(id=request.id or exchange.request.id)
        names = list(request.inputs)
        signature = self._runner.signature
        are_named = not dict(flat_specs(signature.inputs)).keys().isdisjoint(names)
        if are_named or request.outputs or (len(names) > 1 and signature.takes_other_inputs):
            self._set_request(exchange, request, headers)
            return
        budget = Budget()
        instances = [_as_instance(tensor, budget) for tensor in request.inputs.values()]
        predictions_of = split(exchange, instances)
        asked = request._replace(inputs={})
        encodings = headers.get("accept-encoding", "")
        exchange.translate = lambda outputs: self._write(
            asked, encodings, dict(zip(names, predictions_of(outputs)))
        )

    def _set_request(
        self, exchange: FrontendExchange, request: triton.Request, headers: Mapping[str, str]
    ) -> None:
        asked = self._set_inputs(exchange, request)
        exchange.translate = functools.partial(
            self._write, asked, headers.get("accept-encoding", "")
        )

    def _set_inputs(self, exchange: FrontendExchange, request: triton.Request) -> triton.Request:
        """Returns the request without its inputs, which the reply must not keep alive."""
        inputs = request.inputs
        form = exchange.request.form = request.form if self._keeps_tensors else None
        if form and len(inputs) == 1 and self._bare_input in inputs:
            [exchange.request.value] = inputs.values()
        else:
            signature = self._runner.signature
            exchange.request.value = signatures.value_of(inputs, signature, self._is_text)
        if request.outputs:
            exchange.request.outputs = [output.name for output in request.outputs]
        exchange.takes_messages = True
        return triton.Request({}, *request[1:])

    def _write(self, request: triton.Request, encodings: str, output: Any) -> Translation:
        head, raw = self._http_replies.write(request, output)
        head = triton.with_id(head, request.id)
        body = Pieces([head, *raw])
        headers = {SIZE_HEADER: str(len(head))} if raw else JSON_HEADERS
        for encoding in encodings.lower().replace(" ", "").split(","):
            if encoding in _COMPRESSORS:
                return _COMPRESSORS[encoding](bytes(body)), headers | {"content-encoding": encoding}
        return body, headers

    def _write_rpc(self, request: triton.Request, running: Request, output: Any) -> Translation:
        head, raw = self._rpc_replies.write(request, output)
        headers = {"content-type": PROTOBUF}
        if running.wants_stream and running.yields:
            headers[YIELDED_HEADER] = "true"
        return Pieces(rpc_bodies.response_pieces(head, request.id, raw)), headers

    def _check_model(self, name: str, version: str | None) -> None:
        # Triton's versions are whole numbers, so its 1 is our 1.0.
        versions = None, self._version, self._version.removesuffix(".0")
        if name != self._name or version not in versions:
            wanted = quoted(name) + (f" version {quoted(version)}" if version else "")
            raise ModelNotFound(
                f"this URL serves {quoted(self._name)} version {quoted(self._version)}, not "
                f"{wanted}; a client's URL is HOST:PORT/predictions/NAME/VERSION"
            )

    def _is_text(self, name: str) -> bool:
        """Triton's BYTES can mean str or bytes, so the examples decide."""
        return name in self._example_inputs and self._example_inputs[name].dtype is str

    @functools.cached_property
    def _keeps_tensors(self) -> bool:
        return signatures.keeps_tensors(self._runner.signature)

    @functools.cached_property
    def _bare_input(self) -> str | None:
        """The input that the runner would take out of its dict, which it checks anew each time."""
        if self._runner.intake.packaging is not object or self._runner.sessions.declared:
            return None
        name, spec = next(iter(self._runner.signature.inputs.items()), (None, Spec()))
        return None if spec.parts else name

    @functools.cached_property
    def _example_inputs(self) -> dict[str, Spec]:
        examples = map(decode, self._runner.examples.values())
        inputs = map(self._runner.intake.inputs_of, examples)
        return {name: s for each in inputs for name, s in signatures.as_tensors(each).items()}

    @functools.cached_property
    def _full_signature(self) -> Signature:
        """The signature, with the item types of its lists filled in from the examples."""
        signature = self._runner.signature
        outputs = {}
        if self._runner.examples and any(s.dtype is list for s in signature.outputs.values()):
            first = self._runner.first_outputs
            if self._runner.yields and isinstance(first, list) and first:
                first = first[0]
            outputs = signatures.as_tensors(by_name(first))
        return replace(
            signature,
            inputs=signatures.with_lists_known(signature.inputs, self._example_inputs),
            outputs=signatures.with_lists_known(signature.outputs, outputs),
        )


def _as_instance(tensor: Any, budget: Budget) -> Any:
    """A tensor as plain JSON values. BYTES become str, and a single one is not put in a list."""
    if not isinstance(tensor, (list, bytes)):
        return nest(tensor.reshape(-1).tolist(), tensor.shape, budget)
    texts = [item.decode() for item in flatten(tensor)[1]]
    return texts[0] if len(texts) == 1 else texts
