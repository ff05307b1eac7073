"""Where a client's replies arrive, and how they become values."""

from __future__ import annotations

from tensorferry.client.call import Call
from tensorferry.errors import DecodeError, Unavailable, quoted
from tensorferry.interop.replies import read_any_reply
from tensorferry.protocol.pool import Pool
from tensorferry.protocol.replies import BORROW_FROM_BYTES, Reply
from tensorferry.protocol.segments import Segment
from tensorferry.wire.buffers import Buffers
from tensorferry.wire.lookalikes import identify, looks_like_message, looks_like_tensor_proto
from tensorferry.wire.tensors import Arrays


class Memory:
    """All transports of a client use one. The arguments are the client's."""

    def __init__(self, shared_memory: bool | None, max_reply_bytes: int, arrays: Arrays) -> None:
        self.shared = shared_memory
        self.limit = max_reply_bytes
        self.arrays = arrays
        self.pool = Pool()
        self.buffers = Buffers()

    def read(self, call: Call, reply: memoryview, *, borrow: bool = False) -> Reply:
        """A reply that any kind of handler may have sent."""
        try:
            return read_any_reply(reply, self.limit, self.arrays, borrow=borrow)
        except DecodeError as error:
            if looks_like_message(reply):
                raise
            cause = str(error) if looks_like_tensor_proto(reply) else _described(reply)
            raise DecodeError(
                f"the reply of model {quoted(call.model)} is not a tensorferry message: {cause}. "
                "To get its bytes as they came, pass raw=True"
            ) from None

    def read_segment(self, call: Call, segment: Segment, size: int) -> Reply:
        """A reply in one of the pool's segments. Its tensors stay there if they nearly fill it."""
        pool = self.pool
        if size >= max(BORROW_FROM_BYTES, 0.8 * segment.capacity) and pool.may_lend():
            return self.read(call, pool.lend(segment).data[:size], borrow=True)
        try:
            return self.read(call, segment.data[:size])
        finally:
            pool.give_back(segment)

    def close(self) -> None:
        self.pool.close()
        self.buffers.clear()


def expected_size(expected: int, latest: int) -> int:
    """The largest recent size of a reply, unless the latest is under half of that."""
    return latest if latest < expected // 2 else max(latest, expected)


def abandon(*segments: Segment | None) -> None:
    """After a failed call, the worker may still write the reply, or its model keep the request."""
    for segment in filter(None, segments):
        segment.close()


def no_segment(error: OSError) -> str:
    return f"no segment could be made: {error.strerror or error}"


def cannot_share(why: str) -> Unavailable:
    return Unavailable(f"shared_memory=True, but {why}")


def _described(reply: memoryview) -> str:
    if not reply:
        return "it is empty"
    if seems := identify(reply):
        return f"it seems to be {seems}"
    start = reply[:16].tobytes()
    return f"it is {start!r}" if reply == start else f"its {len(reply):,} bytes start {start!r}"
