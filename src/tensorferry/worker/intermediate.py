"""Responses before a request's final one, in the frames that TorchServe's worker writes."""

from __future__ import annotations

import struct
from typing import Any

from ts.protocol.otf_message_handler import create_predict_response

from tensorferry.protocol import notices
from tensorferry.worker.exchange import Exchange

STREAM_HEADER = "ts_stream_next"  # tells the frontend whether more responses follow


def end_early(exchange: Exchange, final: bytes, context: Any, index: int) -> None:
    """End one stream now, as its final response is sent only after the batch's other streams."""
    is_complete = exchange.request.error is None and not exchange.request.abandoned
    body = notices.notice(notices.END, early=True) if is_complete else final
    IntermediateResponses(context, index).send([memoryview(body)])


class IntermediateResponses:
    """Sends the responses that come before a request's final one."""

    def __init__(self, context: Any, index: int) -> None:
        # Split TorchServe's frame for an empty reply around the body, to avoid copying the body.
        ids = {index: context.get_request_id(index)}
        frame = create_predict_response({index: b""}, ids, "", 200, context, True)
        frame = frame or b""  # of a model that spans several processes, only one responds
        self._head = frame[:-8]
        self._tail = frame[-4:]
        self._connection = context.cl_socket

    def send(self, pieces: list[memoryview]) -> None:
        if not self._head:
            return
        length = struct.pack("!i", sum(map(len, pieces)))
        _send_all(self._connection, [self._head + length, *pieces, self._tail])


def _send_all(connection: Any, buffers: list[Any]) -> None:
    sent = connection.sendmsg(buffers)
    for buffer in buffers:  # a signal can cut sendmsg short
        if sent < len(buffer):
            connection.sendall(memoryview(buffer)[max(sent, 0) :])
        sent -= len(buffer)
