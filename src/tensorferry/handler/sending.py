"""From a finished job to its reply: whole, in the caller's memory, in chunks, or held for later."""

import struct
from typing import Any

from ts.protocol.otf_message_handler import create_predict_response

from tensorferry.handler.held import HeldReplies
from tensorferry.handler.job import Job
from tensorferry.handler.limits import ServerLimits
from tensorferry.handler.receiving import BINARY
from tensorferry.wire import notices
from tensorferry.wire.encoder import Message
from tensorferry.wire.failures import HTTP_STATUS, reported_kind, write_failure

_CHUNK_BYTES = 2**19 - 2**8  # with its frame, it fits a buffer size of the frontend's


class Sender:
    def __init__(self, limits: ServerLimits, held: HeldReplies) -> None:
        self._limit = limits.whole_reply.size
        self._held = held

    def reply(self, job: Job, context: Any, index: int) -> bytes:
        if job.output is not None:
            with job:
                body = self._body(job, context, index)
        if job.error is not None:
            body = write_failure(job.error, self._limit)

        if not job.over_http:
            # Without it, a StreamPredictions call takes the worker down. HTTP hangs on it.
            context.set_response_header(index, "ts_stream_next", "false")
        elif job.error is None:
            context.set_response_content_type(index, BINARY)
        else:
            context.set_response_content_type(index, "application/json")
            # The phrase stays ASCII and ours: anything else hangs or restarts the worker.
            kind = reported_kind(job.error)
            context.set_response_status(HTTP_STATUS[kind], kind.__name__, index)
        return body

    def _body(self, job: Job, context: Any, index: int) -> bytes:
        if not isinstance(job.output, Message):
            return job.output or b""
        size = job.output.size
        if job.reply_memory is not None and size <= job.reply_memory.size:
            job.output.write_into(job.reply_memory.data)
            job.value = job.input = job.output = None
            # A model that keeps its input must not see the caller write the next one over it.
            kept = job.request_memory is not None and job.request_memory() is not None
            return notices.notice(notices.SHARED, size=size, request_kept=kept)
        if job.options.accept is None or size <= min(self._limit, notices.LARGE_REPLY_BYTES):
            return job.output.to_bytes()
        if job.options.stream:
            return self._stream(job.output, context, index)
        ticket = self._held.hold(job.output, job.options.ticket)
        return notices.notice(notices.HELD, size=size, ticket=ticket)

    def _stream(self, reply: Message, context: Any, index: int) -> bytes:
        """Send all chunks but the last, which is returned to be the final reply."""
        # TorchServe's own frame for an empty reply, opened up, so that no chunk is copied into it.
        ids = {index: context.get_request_id(index)}
        frame = create_predict_response({index: b""}, ids, "", 200, context, True)
        head, tail = frame[:-8], frame[-4:]
        announcement = memoryview(notices.notice(notices.CHUNKS, size=reply.size))
        total = len(announcement) + reply.size
        count = -(-total // min(_CHUNK_BYTES, self._limit))
        *early, last = _cut([announcement, *reply.pieces()], -(-total // count))
        for chunk in early:
            length = struct.pack("!i", sum(map(len, chunk)))
            _send_all(context.cl_socket, [head + length, *chunk, tail])
        return b"".join(last)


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


def _send_all(connection: Any, buffers: list[Any]) -> None:
    sent = connection.sendmsg(buffers)
    for buffer in buffers:  # a signal can cut sendmsg short
        if sent < len(buffer):
            connection.sendall(memoryview(buffer)[max(sent, 0) :])
        sent -= len(buffer)
