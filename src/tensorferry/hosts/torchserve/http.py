"""Requests that are not our messages: Triton's bodies, and TensorFlow's TensorProto."""

from collections.abc import Mapping
from typing import Any

from tensorferry.errors import EncodeError, InvalidInput, quoted
from tensorferry.hosts.torchserve.triton import TritonRoutes
from tensorferry.interop.compression import inflate
from tensorferry.interop.tensorflow.tensor_proto import read_tensor_proto, write_tensor_proto
from tensorferry.runner.request import Job
from tensorferry.wire.encoder import encode
from tensorferry.wire.lookalikes import looks_like_tensor_proto


class Foreign:
    def __init__(self, triton: TritonRoutes, max_bytes: int) -> None:
        self._triton = triton
        self._max_bytes = max_bytes

    def read_http(self, job: Job, body: Any, headers: Mapping[str, Any]) -> Any:
        """Read the request if it is Triton's, and give None. Otherwise give its body, inflated."""
        headers = {name.lower(): text for name, text in headers.items() if isinstance(text, str)}
        path = headers.get("url_path", "")
        is_tritons = path.partition("/")[0] == "v2"
        if is_tritons and not self._triton.is_inference(job, path):
            return None
        encoding = headers.get("content-encoding", "identity").strip().lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise InvalidInput(f"expected Content-Encoding gzip or deflate, got {quoted(encoding)}")
        if isinstance(body, bytes | bytearray) and encoding != "identity":
            body = inflate(memoryview(body), self._max_bytes)
        if isinstance(body, str) and body.lstrip().startswith("{"):
            body = body.encode()

        if isinstance(body, dict):
            self._triton.read(job, body, headers)
        elif isinstance(body, bytes | bytearray) and (is_tritons or _opens_as_json(body)):
            job.request_size = len(body)
            self._triton.read(
                job, memoryview(bytearray(body) if type(body) is bytes else body), headers
            )
        else:
            return body
        return None

    def read_tensor_proto(self, job: Job, payload: memoryview) -> bool:
        if not looks_like_tensor_proto(payload):
            return False
        job.value = read_tensor_proto(payload, self._max_bytes)
        job.translate = _in_kind
        return True


def _opens_as_json(body: bytes | bytearray) -> bool:
    # A message's length field ends in zero bytes, which JSON never holds.
    return body[7:8] != b"\0" and body[:64].lstrip().startswith(b"{")


def _in_kind(output: Any) -> tuple[bytes, dict[str, str]]:
    """A TensorProto holds one tensor, so anything more goes as our message."""
    try:
        return write_tensor_proto(output), {}
    except EncodeError:
        return encode(output), {}
