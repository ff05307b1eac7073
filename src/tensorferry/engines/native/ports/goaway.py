"""Tells a gRPC caller to move on, while gRPC still serves it.

grpcio sends HTTP/2's GOAWAY only once it is stopping, and cancels every call that was on its way by
then. So the relay sends one first, and for that it has to know where grpcio's frames end.
"""

from __future__ import annotations

import struct

_HEAD = struct.Struct("!IB4x")  # a frame's size in 24 bits and its type in 8, then its flags
_HEADERS = 1
_GOAWAY = 7
_CONTINUATION = 9
_END_HEADERS = 4
# It names the highest stream that there can be, so the calls that have begun go on.
_NOTICE = _HEAD.pack(8 << 8 | _GOAWAY, 0) + struct.pack("!II", 2**31 - 1, 0)


class Frames:
    """The bytes that grpcio sends on one connection. No I/O."""

    def __init__(self) -> None:
        self._start = b""  # of a head whose rest is still to come
        self._missing = 0  # bytes of the current frame's body
        self._is_in_block = True  # nothing may come before the first frame, or amid headers
        self._has_told = False

    def follow(self, data: bytes) -> None:
        data = self._start + data
        at = self._missing
        last_start = len(data) - _HEAD.size
        kind = None
        while at <= last_start:
            size_and_kind, flags = _HEAD.unpack_from(data, at)
            if (kind := size_and_kind & 0xFF) == _GOAWAY:
                self._has_told = True  # a later one must not name a higher stream
            at += _HEAD.size + (size_and_kind >> 8)
        if kind is not None:
            self._is_in_block = kind in (_HEADERS, _CONTINUATION) and not flags & _END_HEADERS
        self._start = data[at:]
        self._missing = max(at - len(data), 0)

    def notice(self) -> bytes:
        """The frame to send now. Empty if the caller has had one, or if none fits in here."""
        if self._has_told or self._is_in_block or self._start or self._missing:
            return b""
        self._has_told = True
        return _NOTICE
