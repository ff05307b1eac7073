"""Reads a reply that any kind of handler may have sent."""

from tensorferry.client.call import Call
from tensorferry.errors import DecodeError, quoted
from tensorferry.interop.replies import read_any_reply
from tensorferry.protocol.pool import Pool
from tensorferry.protocol.replies import BORROW_FROM_BYTES, Reply
from tensorferry.protocol.segments import Segment
from tensorferry.wire.lookalikes import identify, looks_like_message, looks_like_tensor_proto
from tensorferry.wire.tensors import Arrays


def read_any(
    call: Call, reply: memoryview, limit: int, arrays: Arrays, *, borrow: bool = False
) -> Reply:
    try:
        return read_any_reply(reply, limit, arrays, borrow=borrow)
    except DecodeError as error:
        if looks_like_message(reply):
            raise
        cause = str(error) if looks_like_tensor_proto(reply) else _described(reply)
        raise DecodeError(
            f"the reply of model {quoted(call.model)} is not a tensorferry message: {cause}. "
            "To get its bytes as they came, pass raw=True"
        ) from None


def read_lent(
    call: Call, pool: Pool, segment: Segment, size: int, limit: int, arrays: Arrays
) -> Reply:
    """A reply in one of the pool's segments. Its tensors stay there if they nearly fill it."""
    if size >= max(BORROW_FROM_BYTES, 0.8 * segment.capacity) and pool.may_lend():
        return read_any(call, pool.lend(segment).data[:size], limit, arrays, borrow=True)
    reply = read_any(call, segment.data[:size], limit, arrays)
    pool.give_back(segment)
    return reply


def _described(reply: memoryview) -> str:
    if not reply:
        return "it is empty"
    if seems := identify(reply):
        return f"it seems to be {seems}"
    start = reply[:16].tobytes()
    return f"it is {start!r}" if reply == start else f"its {len(reply):,} bytes start {start!r}"
