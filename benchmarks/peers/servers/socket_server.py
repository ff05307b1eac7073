"""The limit for TCP: a length and bare bytes each way, into memory that is used again."""

import functools
import socket
import socketserver
import sys

import numpy as np


@functools.cache
def ramp(count: int) -> memoryview:
    return np.arange(count, dtype=np.float32).data.cast("B")


class Bytes(socketserver.BaseRequestHandler):
    """Four bytes ask for that many floats; anything else is echoed."""

    def handle(self) -> None:
        connection = self.request
        buffer = np.empty(2**26, np.uint8).data
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while length := connection.recv(8, socket.MSG_WAITALL):
            body = buffer[: int.from_bytes(length, "little")]
            filled = 0
            while filled < len(body):
                filled += connection.recv_into(body[filled:]) or len(body)
            reply = ramp(int.from_bytes(body, "little")) if len(body) == 4 else body
            connection.sendmsg([len(reply).to_bytes(8, "little"), reply])


socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Bytes).serve_forever()
