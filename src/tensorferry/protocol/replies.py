"""Reading what comes back: a value, a notice, or an error, whole or in chunks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorferry.errors import DecodeError, TooLarge, quoted
from tensorferry.protocol import notices
from tensorferry.protocol.failures import read_failure
from tensorferry.wire.decoder import header_at_start, read_header, read_value
from tensorferry.wire.memory import Octets, aligned_empty, copy_bytes
from tensorferry.wire.tensors import Arrays

# Smaller tensors get memory of their own, so that keeping one does not keep a whole large reply.
BORROW_FROM_BYTES = 2**20


class Reply(NamedTuple):
    size: int
    value: Any = None
    kind: str | None = None  # the kind of the notice, if the reply has one
    notice: Mapping[str, Any] = {}

    @property
    def has_value(self) -> bool:
        return self.kind in (None, notices.SHARED, notices.CHUNKS)


def read_reply(
    message: memoryview, limit: int, arrays: Arrays = "torch", *, borrow: bool = False
) -> Reply:
    """Raises the error in an error reply. For a notice, `value` is None: it arrives separately."""
    try:
        header = read_header(message)
    except DecodeError:
        if failure := read_failure(message):
            raise failure from None
        raise
    notice = header.fields.get("notice")
    if notice is None and len(message) <= limit:
        value = read_value(
            message, header, copy=not borrow, copy_below=BORROW_FROM_BYTES, arrays=arrays
        )
        return Reply(len(message), value)
    notice = {"size": len(message)} if notice is None else notice
    size = notice.get("size", 0) if isinstance(notice, dict) else None
    if type(size) is not int or size < 0:
        raise DecodeError(f"the server sent a malformed notice: {quoted(notice)}")
    check_reply_size(size, limit)
    return Reply(size, None, str(notice.get("kind")), notice)


def check_reply_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(
            f"the reply takes {size:,} bytes, over this client's max_reply_bytes of {limit:,}"
        )


def value_in(message: memoryview, arrays: Arrays, *, borrow: bool) -> Any:
    header = read_header(message)
    return read_value(message, header, copy=not borrow, copy_below=BORROW_FROM_BYTES, arrays=arrays)


class Assembler:
    """Joins the responses of one stream. `feed` returns a reply once it is complete."""

    def __init__(self, limit: int, arrays: Arrays) -> None:
        self._limit = limit
        self._arrays = arrays
        self._memory: Octets | None = None
        self._filled = 0

    def feed(self, chunk: memoryview) -> Reply | None:
        failure = read_failure(chunk)
        if failure and (failure.request_id or self._memory is None):
            raise failure
        if self._memory is None:
            header = header_at_start(chunk)
            end = header.message_size if "notice" in header.fields else len(chunk)
            first = read_reply(chunk[:end], self._limit, self._arrays)
            chunk = chunk[end:]
            if first.kind != notices.CHUNKS:
                return first
            self._memory = aligned_empty(first.size)
            self._filled = 0
        memory = self._memory
        stop = self._filled + len(chunk)
        if stop > memory.size:
            raise DecodeError(f"the stream goes on past its reply of {memory.size:,} bytes")
        copy_bytes(memory.data[self._filled : stop], chunk)
        self._filled = stop
        if stop < memory.size:
            return None
        self._memory = None
        return Reply(stop, value_in(memory.data, self._arrays, borrow=True), notices.CHUNKS)

    def broken_off(self) -> str:
        """The error text for a stream that ended too soon."""
        if self._memory is None:
            return "the stream broke off before its end"
        return f"the reply broke off after {self._filled:,} of {self._memory.size:,} bytes"
