"""Callers other than our client: HTTP, Triton's bodies, and TensorFlow's TensorProto.

The readers of those formats are imported on first use, as most workers never meet them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensorferry.errors import EncodeError, InvalidInput, quoted
from tensorferry.hosts.exchange import Exchange
from tensorferry.interop.compression import inflate
from tensorferry.protocol.failures import HTTP_STATUS, opens_as_json, reported_kind
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Request
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import Message, encode
from tensorferry.wire.lookalikes import looks_like_tensor_proto

if TYPE_CHECKING:
    from tensorferry.hosts.torchserve.triton import TritonRoutes

BINARY = "application/octet-stream"

Translation = tuple[bytes, dict[str, str]]  # a body in the caller's format, and its HTTP headers


class FrontendExchange(Exchange):
    """A call that came through the frontend, so perhaps over HTTP or in another format."""

    translate: Callable[[Any], Translation] | None = None
    reply_headers: Mapping[str, str] = {}

    def __init__(self, request: Request, headers: Mapping[str, Any]) -> None:
        super().__init__(request)
        # gRPC calls have no headers, but each of their fields shows up here as a dict. The
        # `explain` header is no sure sign of HTTP: /invocations lacks it.
        self.over_http = any(
            isinstance(text, str) and not name.startswith("ts_request_sequence")
            for name, text in headers.items()
        )

    def translated(self, reply: Message) -> bytes:
        assert self.translate
        body, self.reply_headers = self.translate(decode(reply.to_bytes(), copy=False))
        self.request.check_size(len(body))
        self.reply_size = len(body)
        return body

    def set_http_headers(self, context: Any, index: int) -> None:
        if self.request.error is None:
            for name, text in {"content-type": BINARY, **self.reply_headers}.items():
                context.set_response_header(index, name, text)
        else:
            context.set_response_content_type(index, "application/json")
            # The phrase stays ASCII and ours: anything else hangs or restarts the worker.
            kind = reported_kind(self.request.error)
            context.set_response_status(HTTP_STATUS[kind], kind.__name__, index)


class Reader:
    def __init__(self, runner: Runner, max_bytes: int) -> None:
        self._runner = runner
        self._max_bytes = max_bytes

    def read_http(self, exchange: FrontendExchange, body: Any, headers: Mapping[str, Any]) -> Any:
        """Read the request if it is Triton's, and give None. Otherwise give its body, inflated."""
        headers = {name.lower(): text for name, text in headers.items() if isinstance(text, str)}
        path = headers.get("url_path", "")
        is_tritons = path.partition("/")[0] == "v2"
        if is_tritons and not self._triton.is_inference(exchange, path):
            return None
        encoding = headers.get("content-encoding", "identity").strip().lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise InvalidInput(f"expected Content-Encoding gzip or deflate, got {quoted(encoding)}")
        if isinstance(body, (bytes, bytearray)) and encoding != "identity":
            body = inflate(memoryview(body), self._max_bytes)
        if isinstance(body, str) and body.lstrip().startswith("{"):
            body = body.encode()

        if isinstance(body, dict):
            self._triton.read(exchange, body, headers)
        elif isinstance(body, (bytes, bytearray)) and (is_tritons or opens_as_json(body)):
            exchange.request_size = len(body)
            writable = bytearray(body) if type(body) is bytes else body
            self._triton.read(exchange, memoryview(writable), headers)
        else:
            return body
        return None

    def read_tensor_proto(self, exchange: FrontendExchange, payload: memoryview) -> bool:
        if not looks_like_tensor_proto(payload):
            return False
        from tensorferry.interop.tensorflow import tensor_proto

        def in_kind(output: Any) -> Translation:
            try:
                return tensor_proto.write_tensor_proto(output), {}
            except EncodeError:  # a TensorProto holds one tensor, so more goes as our message
                return encode(output), {}

        exchange.request.value = tensor_proto.read_tensor_proto(payload, self._max_bytes)
        exchange.translate = in_kind
        return True

    @functools.cached_property
    def _triton(self) -> TritonRoutes:
        from tensorferry.hosts.torchserve.triton import TritonRoutes

        return TritonRoutes(self._runner)
