"""The direct protocol: an HTTP/1.1 upgrade, and then frames. docs/protocol.md specifies it."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple, Optional

from tensorferry.errors import DecodeError

PATH = "/tensorferry/direct"
UPGRADE = "tensorferry"
ENGINE_HEADER = "tensorferry-engine"  # in every answer of the native server
SEGMENT_HEADER = "tensorferry-segment"  # one of the caller's, to try whether memory can be shared
NO_SHARING_HEADER = "tensorferry-no-shared-memory"  # says why it cannot
MAX_REQUEST_HEADER = "tensorferry-max-request"

CALL = 1
REPLY = 2  # ends the call
VALUE = 3  # one of a stream; more frames follow
SHARED = 4  # ends the call, whose reply is in the caller's segment
FAILURE = 5  # ends the call with the server's own error
CLOSING = 6  # no further call on this connection will start

MAX_META_BYTES = 2**12
# In a call's meta, this comes before the request id and before each header of its trace.
SEPARATOR = "\0"

_MAGIC = b"TFd2"
_HEAD = struct.Struct("<4sHHQd")
_HEAD_BYTES = _HEAD.size
_FIRST_READ_BYTES = 2**14  # a small frame then takes one read


class Head(NamedTuple):
    kind: int
    meta: bytes  # a JSON object or nothing, and in a call perhaps its id and trace
    size: int  # of the body
    seconds: float  # how long the caller will wait for the reply


Allocate = Callable[[Head], Optional[memoryview]]


def head(kind: int, size: int = 0, meta: bytes = b"", seconds: float = 0) -> bytes:
    """All of a frame but the `size` bytes of its body."""
    return _HEAD.pack(_MAGIC, kind, len(meta), size, seconds) + meta


class FrameReader:
    """Parses frames incrementally: receive into `space`, then pass the byte count to `advance`.

    After each head, `allocate` returns the memory for the body, or None to skip the body. It has to
    check the head and raise if it is invalid, as the size in a head cannot be trusted.
    """

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._scratch = self.space = memoryview(bytearray(_FIRST_READ_BYTES))
        self.buffered = 0  # bytes that belong to no frame yet; `advance(0)` looks at them
        self.filled = 0  # bytes of the body that is arriving
        self._head: Head | None = None
        self._body: memoryview | None = None

    def take_whole(self, count: int) -> tuple[int, bytes, bytes, float] | None:
        """A short cut for the usual case, that the bytes just received are exactly one frame.

        Returns its kind, meta, body and seconds, without asking `allocate`. After None, `advance`.
        """
        magic, kind, meta_size, size, seconds = _HEAD.unpack_from(self._scratch)
        start = _HEAD_BYTES + meta_size
        if start + size != count or self.space is not self._scratch:
            return None
        if magic != _MAGIC or meta_size > MAX_META_BYTES:
            return None
        data = self._scratch[:count].tobytes()
        return kind, data[_HEAD_BYTES:start], data[start:], seconds

    def advance(self, count: int) -> tuple[Head, memoryview | None] | None:
        """The frame, if it is now whole. Raises `DecodeError` for an invalid head."""
        if self._head is None:
            self.buffered += count
            self._read_head()
        else:
            self.filled += count
        head = self._head
        body = self._body
        if head is None or self.filled == head.size:
            self._head = self._body = None
            self.space = self._scratch[self.buffered :] if self.buffered else self._scratch
            return head and (head, body)
        missing = head.size - self.filled
        self.space = self._scratch[:missing] if body is None else body[self.filled :]
        return None

    def _read_head(self) -> None:
        scratch = self._scratch
        buffered = self.buffered
        if buffered < _HEAD_BYTES:
            return
        magic, kind, meta_size, size, seconds = _HEAD.unpack_from(scratch)
        if magic != _MAGIC or meta_size > MAX_META_BYTES:
            raise DecodeError("expected a frame of the direct protocol, got other bytes")
        start = _HEAD_BYTES + meta_size
        if buffered < start:
            return
        head = Head(kind, scratch[_HEAD_BYTES:start].tobytes(), size, seconds)
        body = self._body = self._allocate(head)
        self._head = head
        end = min(start + size, buffered)
        self.filled = end - start
        if body is not None:
            body[: self.filled] = scratch[start:end]
        self.buffered = buffered - end
        if self.buffered:
            scratch[: self.buffered] = scratch[end:buffered]
