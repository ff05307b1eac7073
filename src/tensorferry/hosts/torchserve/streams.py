"""From a finished job to its reply: whole, in the caller's memory, in chunks, or held for later."""

import struct
from collections.abc import Generator, Sequence
from typing import Any

from ts.protocol.otf_message_handler import create_predict_response

from tensorferry.errors import TooLarge
from tensorferry.hosts.torchserve import frontend
from tensorferry.hosts.torchserve.held import HeldReplies
from tensorferry.hosts.torchserve.host import BINARY
from tensorferry.hosts.torchserve.limits import ServerLimits
from tensorferry.protocol import clocks, notices
from tensorferry.protocol.failures import HTTP_STATUS, reported_kind, write_failure
from tensorferry.runner.request import Job
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import Message

_CHUNK_BYTES = 2**19 - 2**8  # with its frame, it fits a buffer size of the frontend's
_LEAST_BUFFER_BYTES = 2**12  # what the frontend spends on any response that waits for its reader


class Sender:
    def __init__(self, limits: ServerLimits, held: HeldReplies) -> None:
        self._limit = limits.whole_reply.size
        self._stream_limit = limits.large_reply
        self._held = held

    def replies(self, jobs: Sequence[Job], context: Any) -> list[bytes]:
        bodies = []
        for index, job in enumerate(jobs):
            body = self._reply(job, context, index)
            if job.options.values and any(later.options.values for later in jobs[index + 1 :]):
                # Final replies go out together, and this caller need not wait for those streams.
                early = (
                    body if job.error or job.abandoned else notices.notice(notices.END, early=True)
                )
                _Outlet(context, index).send([memoryview(early)])
                context.set_response_header(index, "ts_stream_next", "false")
            bodies.append(body)
        return bodies

    def _reply(self, job: Job, context: Any, index: int) -> bytes:
        if job.options.values and isinstance(job.output, Generator):
            body = self._send_values(job, _Outlet(context, index))
        elif job.output is not None:
            with job.during("encode"):
                body = self._body(job, context, index)
        if job.error is not None:
            body = write_failure(job.error, self._limit)
        elif job.options.timing and len(body) + clocks.TIMING.size <= self._limit:
            tag = job.options.timing.encode(errors="replace")
            body += clocks.TIMING.pack(tag, *job.seconds.values())

        if not job.over_http:
            # Without it, a StreamPredictions call takes the worker down. HTTP hangs on it.
            context.set_response_header(index, "ts_stream_next", "false")
        elif job.error is None:
            context.set_response_content_type(index, BINARY)
            for name, text in job.headers.items():
                context.set_response_header(index, name, text)
        else:
            context.set_response_content_type(index, "application/json")
            # The phrase stays ASCII and ours: anything else hangs or restarts the worker.
            kind = reported_kind(job.error)
            context.set_response_status(HTTP_STATUS[kind], kind.__name__, index)
        return body

    def _body(self, job: Job, context: Any, index: int) -> bytes:
        if not isinstance(job.output, Message):
            return job.output if isinstance(job.output, bytes) else b""
        if job.translate:
            body, job.headers = job.translate(decode(job.output.to_bytes(), copy=False))
            job.check_size(len(body))
            return body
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
            *early, last = self._chunks(job.output)
            outlet = _Outlet(context, index)
            for chunk in early:
                outlet.send(chunk)
            return b"".join(last)
        ticket = self._held.hold(job.output, job.options.ticket)
        return notices.notice(notices.HELD, size=size, ticket=ticket)

    def _send_values(self, job: Job, outlet: "_Outlet") -> bytes:
        """Send each value as it comes, and return the final reply."""
        values: Any = job.output
        sent = buffered = 0
        with frontend.watch_caller(job.id) as has_left:
            while job.error is None and not job.abandoned:
                value = None
                with job.during("forward"):
                    value = next(values, None)
                if value is None:
                    break
                with job.during("encode"):
                    sent += value.size
                    # TorchServe does not slow us down for a slow reader, but keeps it all.
                    buffered += max(value.size, _LEAST_BUFFER_BYTES)
                    if buffered > self._stream_limit.size:
                        raise TooLarge(
                            f"the stream takes {buffered:,} bytes so far, counting each value as "
                            f"{_LEAST_BUFFER_BYTES:,} or more, {self._stream_limit.advice}"
                        )
                    is_small = value.size <= min(self._limit, _CHUNK_BYTES)
                    for chunk in [value.pieces()] if is_small else self._chunks(value):
                        outlet.send(chunk)
                    if has_left():
                        job.abandon()
        with job.during("forward"):
            values.close()
        job.reply_size = sent
        return notices.notice(notices.LATE if job.abandoned else notices.END)

    def _chunks(self, reply: Message) -> list[list[memoryview]]:
        """Its announcement and its bytes, in even parts."""
        announcement = memoryview(notices.notice(notices.CHUNKS, size=reply.size))
        total = len(announcement) + reply.size
        count = -(-total // min(_CHUNK_BYTES, self._limit))
        return _cut([announcement, *reply.pieces()], -(-total // count))


class _Outlet:
    """Sends one request its responses before the final one."""

    def __init__(self, context: Any, index: int) -> None:
        # TorchServe's own frame for an empty reply, opened up, so that nothing is copied into it.
        ids = {index: context.get_request_id(index)}
        frame = create_predict_response({index: b""}, ids, "", 200, context, True)
        self._head, self._tail = frame[:-8], frame[-4:]
        self._connection = context.cl_socket

    def send(self, pieces: list[memoryview]) -> None:
        length = struct.pack("!i", sum(map(len, pieces)))
        _send_all(self._connection, [self._head + length, *pieces, self._tail])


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
