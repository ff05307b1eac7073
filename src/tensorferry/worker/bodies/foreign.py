"""Callers other than our client: HTTP, envelopes, Triton's bodies, and TensorFlow's TensorProto.

The readers of those formats are imported on first use, as most workers never need them.
"""

from __future__ import annotations

import functools
import json
import urllib.parse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensorferry.errors import EncodeError, InvalidInput, listed, quoted
from tensorferry.interop.compression import inflate
from tensorferry.interop.fields import BINARY, JSON, MULTIPART, URL_ENCODED, media_type_of
from tensorferry.protocol.clocks import STAMP_FIELD
from tensorferry.protocol.failures import opens_as_json
from tensorferry.protocol.service import PADDING_FIELD
from tensorferry.protocol.triton import METHOD_HEADER
from tensorferry.runner.core import Runner
from tensorferry.wire.encoder import encode
from tensorferry.wire.lookalikes import FileKind, looks_like_tensor_proto
from tensorferry.worker.arrival import Repeated
from tensorferry.worker.bodies.translation import FrontendExchange, Translation
from tensorferry.worker.exchange import body_in

if TYPE_CHECKING:
    from tensorferry.worker.bodies.plain import PlainRoutes
    from tensorferry.worker.bodies.triton import TritonRoutes

_FORMS = (URL_ENCODED, MULTIPART)


class ForeignReader:
    """Reads bodies in other formats.

    `read_grpc` and `read_http` return the body if it may be a message or a TensorProto. Otherwise
    they fill in the exchange themselves, and return None.
    """

    envelope: str | None = None  # the server's `service_envelope`

    def __init__(self, runner: Runner, max_bytes: int) -> None:
        self._runner = runner
        self._max_bytes = max_bytes

    def read_grpc(self, exchange: FrontendExchange, fields: Mapping[str, Any]) -> Any:
        body = body_in(fields)
        known = ("body" if "body" in fields else "data", STAMP_FIELD, PADDING_FIELD)
        if others := [name for name in fields if name not in known]:
            self._refuse_other_fields(others)
        if self.envelope and opens_as_json(body):  # KServe's wrapper can call by gRPC
            return self._plain.read(exchange, body, JSON, {})
        return body

    def read_http(
        self, exchange: FrontendExchange, fields: Mapping[str, Any], given: Mapping[str, Any]
    ) -> Any:
        headers = {name.lower(): text for name, text in given.items() if isinstance(text, str)}
        if method := headers.get(METHOD_HEADER):
            return self._triton.read_rpc(exchange, memoryview(body_in(fields)), method, headers)
        # Only our front sets this. TorchServe's frontend drops a query, or adds it to the fields.
        query = headers.get("url_query")
        if query and (given_names := urllib.parse.parse_qs(query, keep_blank_values=True)):
            raise _beside_the_body(list(given_names))
        path = headers.get("url_path", "")
        is_tritons = path.partition("/")[0] == "v2"
        if is_tritons and not self._triton.is_inference(exchange, path):
            return None
        media_type = media_type_of(headers.get("content-type", "")).lower()
        parts = {name: _as_sent(value, given.get(name)) for name, value in fields.items()}
        main = "body" if "body" in parts else "data"
        *repeats, body = parts.get(main, [b""])
        if media_type in _FORMS and not _is_binary(body) and not (is_tritons and body):
            _refuse_compressed_form(headers)
            return self._plain.read_form(exchange, parts, media_type, headers)
        # /invocations takes the model's name from its query.
        others = [name for name in parts if name not in (main, "model_name")]
        if others or repeats:
            self._refuse_other_fields(others or [main])

        if "content-encoding" in headers:
            body = self._inflated(body, headers["content-encoding"])
        if is_tritons or "inference-header-content-length" in headers:
            exchange.request_size = len(body)
            writable = bytearray(body) if type(body) is bytes else body
            return self._triton.read(exchange, memoryview(writable), headers)
        if not _is_binary(body):
            return self._plain.read(exchange, body, media_type, headers)
        if "json" in headers.get("accept", "").lower():
            self._plain.choose_reply(exchange, headers, json_by_default=False)
        return body

    def read_tensor_proto(self, exchange: FrontendExchange, payload: memoryview) -> bool:
        if not looks_like_tensor_proto(payload):
            return False
        from tensorferry.interop import tensor_proto

        def as_tensor_proto(output: Any) -> Translation:
            try:
                return tensor_proto.write_tensor_proto(output), {}
            except EncodeError:  # a TensorProto holds only one tensor, so fall back to a message
                return encode(output), {}

        exchange.request.value = tensor_proto.read_tensor_proto(payload, self._max_bytes)
        exchange.translate = exchange.translate or as_tensor_proto
        return True

    def _refuse_other_fields(self, names: list[str]) -> None:
        reads_fields_itself = self._runner.own_hooks & {"handle", "preprocess"}
        if not reads_fields_itself:
            raise _beside_the_body(names)

    def _inflated(self, body: bytes, encoding: str) -> bytes:
        encoding = encoding.strip().lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise InvalidInput(f"expected Content-Encoding gzip or deflate, got {quoted(encoding)}")
        return body if encoding == "identity" else inflate(memoryview(body), self._max_bytes)

    @functools.cached_property
    def _triton(self) -> TritonRoutes:
        from tensorferry.worker.bodies.triton import TritonRoutes

        return TritonRoutes(self._runner)

    @functools.cached_property
    def _plain(self) -> PlainRoutes:
        from tensorferry.worker.bodies.plain import PlainRoutes

        return PlainRoutes(self._runner, self.envelope, lambda: self._triton)


def _beside_the_body(names: list[str]) -> InvalidInput:
    return InvalidInput(
        f"expected the whole request in its body, got {listed(names)} beside it, in the URL or as "
        "a field; send each input as a key of the JSON, a field of a form or a part of the message"
    )


def _refuse_compressed_form(headers: Mapping[str, str]) -> None:
    """Its fields are not inflated, so an input that takes a file would get the compressed bytes."""
    if headers.get("content-encoding", "").strip().lower() not in ("", "identity"):
        raise InvalidInput(
            "a form cannot be compressed, and the body is labelled as one, which is curl's "
            f"default; for JSON, add -H 'Content-Type: {JSON}', and for a file, "
            f"-H 'Content-Type: {BINARY}'"
        )


def _is_binary(body: bytes) -> bool:
    return bool(FileKind.SAFETENSORS.magic.match(body) or FileKind.TENSOR_PROTO.magic.match(body))


def _as_sent(value: Any, about: object) -> list[Any]:
    """A field's values as bytes. TorchServe decodes them for a handler with its own preprocess."""
    if isinstance(value, Repeated):
        return value
    if isinstance(value, (bytes, bytearray, memoryview)):
        return [value]
    is_text = isinstance(value, str) and about != {"content-type": JSON}
    return [(value if is_text else json.dumps(value)).encode()]
