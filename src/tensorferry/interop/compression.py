"""gzip and zlib streams, inflated no further than a limit."""

from __future__ import annotations

import io
import zlib

from tensorferry.errors import DecodeError, TooLarge

_EITHER_HEADER = 32 + zlib.MAX_WBITS
_MAX_STREAMS = 2**14
_STEP = 2**14  # deflate gives at most 1,032 bytes for one, so a step cannot overshoot by much


def inflate(data: bytes | memoryview, max_bytes: int) -> bytes:
    """Takes HTTP's `gzip` and `deflate` alike. Raises `DecodeError` or `TooLarge`."""
    view = memoryview(data)
    result = io.BytesIO()
    size = 0
    position = 0
    for _ in range(_MAX_STREAMS):  # gzip files may be joined end to end
        stream = zlib.decompressobj(_EITHER_HEADER)
        while not stream.eof:
            step = view[position : position + _STEP]
            if not step:
                raise DecodeError(f"the compressed data is cut short, at {len(view):,} bytes")
            try:
                size += result.write(stream.decompress(step, max_bytes - size + 1))
            except zlib.error as error:
                raise DecodeError(f"the compressed data is damaged: {error}") from None
            if size > max_bytes:
                raise TooLarge(
                    f"expected at most {max_bytes:,} bytes once inflated, got more; "
                    "leave it uncompressed, or make it smaller"
                )
            position += len(step) - len(stream.unused_data)
        if position == len(view):
            return result.getvalue()
    raise TooLarge(f"expected at most {_MAX_STREAMS:,} compressed streams, got more; join them")
