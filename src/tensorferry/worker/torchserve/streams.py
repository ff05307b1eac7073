"""A generator's values and a large reply's chunks, over TorchServe's StreamPredictions."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from tensorferry.errors import TooLarge
from tensorferry.protocol import notices
from tensorferry.runner.request import Limit
from tensorferry.wire.encoder import Message
from tensorferry.worker.exchange import Exchange
from tensorferry.worker.intermediate import IntermediateResponses
from tensorferry.worker.streams import send_next
from tensorferry.worker.torchserve import frontend

_CHUNK_BYTES = 2**19 - 2**8  # so that a chunk and its framing fit a 512 KiB frontend buffer
_MIN_BUFFER_BYTES = 2**12  # the least memory that the frontend uses for an unread response
# The frontend buffers every response that a caller has not read, and loses the worker if it runs
# out of memory. So a stream may use 1/7 of that memory and a reply 1/2: three paused streams and a
# stalled reply then fit at once. On a machine with 8 GB, both shares are above the usual size
# limit.
_STREAM_SHARE = 7
_REPLY_SHARE = 2


class Sender:
    def __init__(self, response_limit: int, stream_limit: Limit) -> None:
        self._chunk_size = min(_CHUNK_BYTES, response_limit)
        self._stream_limit = stream_limit

    def send_chunks(self, reply: Message, context: Any, index: int) -> bytes:
        """Send all but the last chunk, which is the final response."""
        limit = _within_memory(self._stream_limit, _REPLY_SHARE)
        if reply.size > limit.size:
            raise TooLarge(f"the reply takes {reply.size:,} bytes, {limit.advice}")
        *early, last = self._chunks(reply)
        responses = IntermediateResponses(context, index)
        for chunk in early:
            responses.send(chunk)
        return b"".join(last)

    def send_values(self, exchange: Exchange, context: Any, index: int) -> None:
        """If the output is a stream, run it, and send each value as it comes."""
        request = exchange.request
        values = exchange.request.output
        if not isinstance(values, Generator):
            return
        responses = IntermediateResponses(context, index)
        buffered = 0
        limit = _within_memory(self._stream_limit, _STREAM_SHARE)
        request.has_left = frontend.watch_caller(request.id)

        def send(value: Message) -> None:
            nonlocal buffered
            exchange.reply_size += value.size
            # TorchServe has no backpressure: it buffers all that the caller has not read.
            buffered += max(value.size, _MIN_BUFFER_BYTES)
            if buffered > limit.size:
                raise TooLarge(
                    f"the stream takes {buffered:,} bytes so far, counting each value as "
                    f"{_MIN_BUFFER_BYTES:,} or more, {limit.advice}"
                )
            is_small = value.size <= self._chunk_size
            for chunk in [value.pieces()] if is_small else self._chunks(value):
                responses.send(chunk)

        while send_next(request, values, send):
            pass

    def _chunks(self, reply: Message) -> list[list[memoryview]]:
        """The CHUNKS notice and the reply's bytes, cut into chunks of equal size."""
        announcement = memoryview(notices.notice(notices.CHUNKS, size=reply.size))
        total = len(announcement) + reply.size
        count = -(-total // self._chunk_size)
        return _cut([announcement, *reply.pieces()], -(-total // count))


def _within_memory(limit: Limit, share: int) -> Limit:
    memory = frontend.buffer_memory()
    if memory is None or memory // share >= limit.size:
        return limit
    return Limit(
        memory // share,
        f"over the limit of {memory // share:,}, which is 1/{share} of the memory that "
        "TorchServe's JVM has for buffers; raise -XX:MaxDirectMemorySize in vmargs",
    )


def _cut(pieces: list[memoryview], size: int) -> list[list[memoryview]]:
    """The same bytes, in runs of `size`."""
    chunks: list[list[memoryview]] = []
    room = 0
    for piece in pieces:
        while piece:
            if not room:
                chunks.append([])
                room = size
            chunks[-1].append(piece[:room])
            piece, room = piece[room:], max(room - len(piece), 0)
    return chunks
