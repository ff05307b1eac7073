"""A load generator that does next to nothing: one thread, raw sockets and requests made beforehand.

It treats every server alike. Only the bytes of a request, and where a reply ends, differ.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
import select
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

import tensorferry
from benchmarks import running
from tensorferry.protocol import frames

_FRAME_HEAD = struct.Struct("<6xHQ8x")
_CONTENT_LENGTH = re.compile(rb"\ncontent-length: *(\d+)\r\n(?:[^\r]+\r\n)*\r\n", re.IGNORECASE)
_HEAD_BYTES = 1024  # more than any server puts before the tensor
_PATIENCE_S = 120
_TRITON_TYPES = {"int32": "INT32", "int64": "INT64", "float32": "FP32"}


class Protocol(NamedTuple):
    """In each protocol here, a reply ends with the bytes of its tensor."""

    port: int
    request: Callable[[NDArray[Any]], bytes]
    reply_length: Callable[[bytearray, int], int]  # from its first bytes; -1 if they are too few
    upgrade: bytes = b""


def direct(server: tensorferry.Server, model: str) -> Protocol:
    meta = json.dumps({"model": model}).encode()

    def request(x: NDArray[Any]) -> bytes:
        body = tensorferry.encode(x)
        return frames.head(frames.CALL, len(body), meta, _PATIENCE_S) + body

    headers = {"connection": "Upgrade", "upgrade": frames.UPGRADE, **running.authorization(server)}
    upgrade = _http_head(f"GET {frames.PATH}", headers)
    return Protocol(running.port(server.address), request, _frame_length, upgrade)


def bare_http(port: int) -> Protocol:
    return Protocol(port, lambda x: _post("/inference", {}, x.tobytes()), _http_length)


def triton_http(port: int, model: str, headers: dict[str, str]) -> Protocol:
    def request(x: NDArray[Any]) -> bytes:
        tensor = {"name": "x", "shape": x.shape, "datatype": _TRITON_TYPES[x.dtype.name]}
        inputs = [tensor | {"parameters": {"binary_data_size": x.nbytes}}]
        text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        sent = headers | {"inference-header-content-length": str(len(text))}
        return _post(f"/v2/models/{model}/infer", sent, text + x.tobytes())

    return Protocol(port, request, _http_length)


class _Caller:
    def __init__(self, connection: socket.socket, capacity: int) -> None:
        self.connection = connection
        self.buffer = bytearray(capacity)
        self.view = memoryview(self.buffer)
        self.filled = 0
        self.length = -1
        self.request = 0
        self.sent_at = 0.0  # while it has no call under way


class Callers:
    """Each has a connection, and sends its next call as soon as it has a reply."""

    def __init__(self, protocol: Protocol, stack: contextlib.ExitStack) -> None:
        self._protocol = protocol
        self._stack = stack
        self._poll = stack.enter_context(select.epoll())
        self._callers: dict[int, _Caller] = {}

    def add(self, reply_bytes: int) -> None:
        address = "127.0.0.1", self._protocol.port
        connection = self._stack.enter_context(socket.create_connection(address))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._protocol.upgrade:
            connection.sendall(self._protocol.upgrade)
            answer = connection.recv(_HEAD_BYTES)
            if not answer.startswith(b"HTTP/1.1 101"):
                sys.exit(f"the upgrade was refused: {answer!r}")
        self._callers[connection.fileno()] = _Caller(connection, reply_bytes + _HEAD_BYTES)
        self._poll.register(connection, select.EPOLLIN)

    def run(
        self,
        requests: Sequence[bytes],
        is_right: Callable[[int, bytearray, int], bool],
        seconds: float = math.inf,
        calls: float = math.inf,
        once_all_wait: Callable[[], object] = lambda: None,
    ) -> list[float]:
        """Sends the requests in a cycle until either limit, and gives each call's seconds.

        `is_right` gets the request's index, a buffer that starts with the reply, and its length.
        """
        times: list[float] = []
        sent = 0
        end = time.perf_counter() + seconds
        reply_length = self._protocol.reply_length

        def send(caller: _Caller) -> None:
            nonlocal sent
            caller.request = sent % len(requests)
            caller.sent_at = time.perf_counter()
            caller.connection.sendall(requests[caller.request])
            sent += 1

        for caller in self._callers.values():
            send(caller)
        once_all_wait()
        while len(times) < sent:
            for descriptor, _ in self._poll.poll(_PATIENCE_S) or sys.exit("no reply has come"):
                caller = self._callers[descriptor]
                if not caller.sent_at:  # a server may hang up on one that has finished
                    self._poll.unregister(descriptor)
                    continue
                count = caller.connection.recv_into(caller.view[caller.filled :])
                caller.filled += count
                if caller.length < 0:
                    caller.length = reply_length(caller.buffer, caller.filled)
                if count and not 0 <= caller.length <= caller.filled:
                    continue
                now = time.perf_counter()
                if not count or not is_right(caller.request, caller.buffer, caller.length):
                    sys.exit(f"a wrong reply: {caller.buffer[: min(caller.filled, 400)]!r}")
                times.append(now - caller.sent_at)
                caller.sent_at = 0
                caller.filled = 0
                caller.length = -1
                if now < end and sent < calls:
                    send(caller)
        return times


@contextlib.contextmanager
def connected(protocol: Protocol, count: int, reply_bytes: int) -> Iterator[Callers]:
    with contextlib.ExitStack() as stack:
        callers = Callers(protocol, stack)
        for _ in range(count):
            callers.add(reply_bytes)
        yield callers


def ends_with(expected: bytes) -> Callable[[int, bytearray, int], bool]:
    return lambda _, buffer, length: buffer.endswith(expected, 0, length)


def _frame_length(buffer: bytearray, filled: int) -> int:
    if filled < _FRAME_HEAD.size:
        return -1
    return _FRAME_HEAD.size + int(sum(_FRAME_HEAD.unpack_from(buffer)))


def _http_length(buffer: bytearray, filled: int) -> int:
    found = _CONTENT_LENGTH.search(buffer, 0, filled)
    return found.end() + int(found[1]) if found else -1


def _post(path: str, headers: dict[str, str], body: bytes) -> bytes:
    content = {"content-type": "application/octet-stream", "content-length": str(len(body))}
    return _http_head(f"POST {path}", headers | content) + body


def _http_head(start: str, headers: dict[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{start} HTTP/1.1\r\nhost: 127.0.0.1\r\n{lines}\r\n".encode()
