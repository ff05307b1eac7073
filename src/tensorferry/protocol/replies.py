"""Reading what comes back: a value, a notice, or an error, whole or in chunks."""

from collections.abc import AsyncIterable
from typing import Any, NamedTuple

import numpy as np

from tensorferry.client.grpc.statuses import Passing
from tensorferry.errors import DecodeError, TooLarge, quoted
from tensorferry.interop.tensorflow.tensor_proto import read_tensor_proto
from tensorferry.protocol import notices
from tensorferry.protocol.failures import read_failure
from tensorferry.wire.decoder import header_at_start, read_header, read_value
from tensorferry.wire.header import DATA_ALIGNMENT
from tensorferry.wire.lookalikes import looks_like_tensor_proto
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


def read_reply(message: memoryview, limit: int) -> Reply:
    if failure := read_failure(message):
        raise failure
    try:
        header = read_header(message)
    except DecodeError:
        if looks_like_tensor_proto(message):  # from a handler that uses tf.io.serialize_tensor
            return Reply(len(message), read_tensor_proto(message, limit))
        raise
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
    """Takes the responses of one stream, and gives each reply only when all of it has come."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._memory: Octets | None = None
        self._filled = 0

    def feed(self, chunk: memoryview) -> Reply | None:
        failure = read_failure(chunk)
        if failure and (failure.request_id or self._memory is None):
            raise failure
        if self._memory is None:
            header = header_at_start(chunk)
            end = header.message_size if "notice" in header.fields else len(chunk)
            first, chunk = read_reply(chunk[:end], self._limit), chunk[end:]
            if first.kind != notices.CHUNKS:
                return first
            self._memory, self._filled = _aligned(first.size), 0
        memory, stop = self._memory, self._filled + len(chunk)
        if stop > memory.size:
            raise _overrun(memory.size)
        copy_bytes(memory.data[self._filled : stop], chunk)
        self._filled = stop
        if stop < memory.size:
            return None
        self._memory = None
        return Reply(stop, value_in(memory, stop, borrow=True))

    async def only_reply(self, chunks: AsyncIterable[memoryview]) -> Reply:
        reply = None
        async for chunk in chunks:
            if reply:
                raise _overrun(reply.size)
            reply = self.feed(chunk)
        if reply is None:
            raise self.broken_off()
        return reply

    def broken_off(self) -> Passing:
        if self._memory is None:
            return Passing("the stream broke off before its end")
        return Passing(f"the reply broke off after {self._filled:,} of {self._memory.size:,} bytes")


def _overrun(size: int) -> DecodeError:
    return DecodeError(f"the stream goes on past its reply of {size:,} bytes")


def _aligned(size: int) -> Octets:
    # NumPy asks for huge pages, which makes fresh memory several times cheaper than a bytearray's.
    memory = np.empty(size + DATA_ALIGNMENT, np.uint8)
    start = -address(memory) % DATA_ALIGNMENT
    return memory[start : start + size]
