"""A reference for TCP: a length and bare bytes each way, into memory that is used again.

Its arguments are a port and, for TLS, the files of a certificate and its key.
"""

import socket
import socketserver
import ssl
import sys

import numpy as np

from benchmarks.peers.servers import ramps

_TLS_RECORD = 2**14


def send(connection: socket.socket, body: memoryview) -> None:
    length = len(body).to_bytes(8, "little")
    if not isinstance(connection, ssl.SSLSocket):
        connection.sendmsg([length, body])
        return
    first = _TLS_RECORD - len(length)
    connection.sendall(length + body[:first])
    connection.sendall(body[first:])


def receive(connection: socket.socket, buffer: memoryview) -> memoryview:
    """Empty once the other side has hung up."""
    body = buffer[: int.from_bytes(connection.recv(8), "little")]
    filled = 0
    while filled < len(body):  # which measures faster than MSG_WAITALL
        filled += connection.recv_into(body[filled:]) or len(body)
    return body


class Bytes(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        connection = self.request
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.argv[2:]:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(sys.argv[2], sys.argv[3])
            connection = context.wrap_socket(connection, server_side=True)
        buffer = np.empty(2**26, np.uint8).data
        while body := receive(connection, buffer):
            send(connection, memoryview(ramps.answer(body)))


if __name__ == "__main__":
    socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Bytes).serve_forever()
