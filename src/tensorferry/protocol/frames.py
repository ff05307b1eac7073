"""The direct path's frames: a head of 64 bytes, and then a message."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, Optional

from tensorferry.errors import DecodeError

CALL = 1
REPLY = 2
DECLINED = 3  # the call did not start; send it through TorchServe instead
QUEUE_FULL = 4  # the call did not start

_MAGIC = b"TFd1"
_HEAD = struct.Struct("<4sIQd32sd")
_HEAD_BYTES = _HEAD.size
_FIRST_READ_BYTES = 2**14  # a small frame then takes one read


class Head(NamedTuple):
    kind: int
    size: int  # of the message
    seconds: float  # how long the caller will wait for the reply
    token: bytes  # a call's lease
    pause: float  # seconds from the last frame that the caller read to the start of this call


Allocate = Callable[[Head], Optional[memoryview]]


def frame(
    kind: int,
    pieces: Sequence[memoryview] = (),
    seconds: float = 0,
    token: bytes = b"",
    pause: float = 0,
) -> list[memoryview]:
    head = _HEAD.pack(_MAGIC, kind, sum(map(len, pieces)), seconds, token, pause)
    return [memoryview(head), *pieces]


class FrameReader:
    """Parses frames incrementally: receive into `space`, then pass the byte count to `advance`.

    After each head, `allocate` returns the memory for the message, or None to skip the message. It
    has to check the head and raise if it is invalid, as the size in a head cannot be trusted.
    """

    space: memoryview
    has_surplus = False  # bytes came after a frame, and were dropped
    _head: Head | None
    _message: memoryview | None
    _filled: int  # bytes of the head, and then of the message

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self._scratch = memoryview(bytearray(_FIRST_READ_BYTES))
        self._reset()

    @property
    def is_mid_frame(self) -> bool:
        return self._head is not None or self._filled > 0

    def advance(self, count: int) -> tuple[Head, memoryview | None] | None:
        """The frame, if it is now whole. Raises `DecodeError` for an invalid head."""
        self._filled += count
        if self._head is None:
            if self._filled < _HEAD_BYTES:
                self.space = self._scratch[self._filled :]
                return None
            self._head = self._read_head()
        head, message = self._head, self._message
        if self._filled == head.size:
            self._reset()
            return head, message
        if message is None:
            self.space = self._scratch[: head.size - self._filled]
        else:
            self.space = message[self._filled :]
        return None

    def _read_head(self) -> Head:
        magic, kind, size, seconds, token, pause = _HEAD.unpack_from(self._scratch)
        if magic != _MAGIC:
            raise DecodeError("expected a frame of the direct path, got other bytes")
        self._filled -= _HEAD_BYTES
        if self._filled > size:
            self._filled, self.has_surplus = size, True
        self._message = self._allocate(head := Head(kind, size, seconds, token, pause))
        if self._message is not None:
            self._message[: self._filled] = self._scratch[_HEAD_BYTES : _HEAD_BYTES + self._filled]
        return head

    def _reset(self) -> None:
        self.space = self._scratch
        self._head = self._message = None
        self._filled = 0
