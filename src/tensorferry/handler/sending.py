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

_CHUNK_BYTES = 2**20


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
            self._stream(job.output, context, index)
            return b""
        ticket = self._held.hold(job.output, job.options.ticket)
        return notices.notice(notices.HELD, size=size, ticket=ticket)

    def _stream(self, reply: Message, context: Any, index: int) -> None:
        # TorchServe's own frame for an empty reply, opened up, so that no chunk is copied into it.
        ids = {index: context.get_request_id(index)}
        frame = create_predict_response({index: b""}, ids, "", 200, context, True)
        head, tail = frame[:-8], frame[-4:]
        pieces = reply.pieces()
        step = min(_CHUNK_BYTES, self._limit)
        for piece in [memoryview(notices.notice(notices.CHUNKS, size=reply.size)), *pieces]:
            for start in range(0, len(piece), step):
                chunk = piece[start : start + step]
                _send_all(context.cl_socket, [head + struct.pack("!i", len(chunk)), chunk, tail])


def _send_all(connection: Any, buffers: list[Any]) -> None:
    sent = connection.sendmsg(buffers)
    for buffer in buffers:  # a signal can cut sendmsg short
        if sent < len(buffer):
            connection.sendall(memoryview(buffer)[max(sent, 0) :])
        sent -= len(buffer)
