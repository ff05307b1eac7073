"""Reading what comes back: a value, a notice, or an error, whole or in chunks."""

from typing import Any, NamedTuple

import numpy as np

from tensorferry.client import envelope
from tensorferry.errors import DecodeError, TooLarge, Unavailable, quoted
from tensorferry.wire import notices
from tensorferry.wire.decoder import header_at_start, read_header, read_value
from tensorferry.wire.failures import read_failure
from tensorferry.wire.header import DATA_ALIGNMENT
from tensorferry.wire.memory import Octets, address, copy_bytes

# Smaller tensors get memory of their own, so that keeping one does not keep a whole large reply.
_BORROW_FROM_BYTES = 2**20


class Reply(NamedTuple):
    """The value, or else a notice that says where it is."""

    size: int
    value: Any = None
    notice: dict[str, Any] | None = None

    @property
    def kind(self) -> object:
        return self.notice and self.notice.get("kind")


def read_response(response: bytes, limit: int) -> Reply:
    return _read(envelope.prediction_in(response), limit)


def _read(message: memoryview, limit: int) -> Reply:
    if failure := read_failure(message):
        raise failure
    header = read_header(message)
    notice = header.fields.get("notice")
    if notice is None:
        return Reply(len(message), read_value(message, header, copy=True))
    size = notice.get("size", 0) if isinstance(notice, dict) else None
    if type(size) is not int or size < 0:
        raise DecodeError(f"the server sent a malformed notice: {quoted(notice)}")
    if size > limit:
        raise TooLarge(
            f"the reply takes {size:,} bytes, over this client's max_reply_bytes of {limit:,}"
        )
    return Reply(size, notice=notice)


def value_in(memory: Octets, size: int, *, borrow: bool) -> Any:
    message = memory.data[:size]
    return read_value(message, read_header(message), copy=not borrow, copy_below=_BORROW_FROM_BYTES)


class Assembler:
    """Takes the responses of one stream, and gives a reply only if all of it has come."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._first: Reply | None = None
        self._memory = np.empty(0, np.uint8)
        self._filled = 0

    def feed(self, response: bytes) -> None:
        chunk = envelope.prediction_in(response)
        if self._first is None:
            if failure := read_failure(chunk):
                raise failure
            header = header_at_start(chunk)
            end = header.message_size if "notice" in header.fields else len(chunk)
            self._first, chunk = _read(chunk[:end], self._limit), chunk[end:]
            if self._first.kind == notices.CHUNKS:
                self._memory = _aligned(self._first.size)
        elif (failure := read_failure(chunk)) and failure.request_id:
            raise failure
        stop = self._filled + len(chunk)
        if stop > self._memory.size:
            raise DecodeError(f"the stream goes on past its reply of {self._first.size:,} bytes")
        copy_bytes(self._memory.data[self._filled : stop], chunk)
        self._filled = stop

    def result(self) -> Reply:
        if self._first is None or self._filled < self._memory.size:
            raise Unavailable(
                f"the reply broke off after {self._filled:,} of {self._memory.size:,} bytes"
            )
        if self._first.kind != notices.CHUNKS:
            return self._first
        return Reply(self._filled, value_in(self._memory, self._filled, borrow=True))


def _aligned(size: int) -> Octets:
    # NumPy asks for huge pages, which makes fresh memory several times cheaper than a bytearray's.
    memory = np.empty(size + DATA_ALIGNMENT, np.uint8)
    start = -address(memory) % DATA_ALIGNMENT
    return memory[start : start + size]
