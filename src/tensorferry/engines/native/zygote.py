"""The front's end of the process that workers fork from."""

from __future__ import annotations

import asyncio
import itertools
import logging
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Protocol

from tensorferry.protocol import link

_log = logging.getLogger(__name__)


class Child(Protocol):
    def forked(self, pid: int) -> None: ...

    def ended(self, code: int | None) -> None:
        """With no `code`, the zygote has ended, and the child may still be running."""


class Zygote:
    """Starts at the first `fork`, and again if it has ended."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._ids = itertools.count(9000)  # where TorchServe's ids start
        self._children: dict[int, Child] = {}

    def start(self) -> socket.socket:
        if self._socket is None:
            self._socket, theirs = socket.socketpair()
            with theirs:
                module = ["-u", "-m", "tensorferry.worker.zygote", str(theirs.fileno())]
                self._process = subprocess.Popen(
                    [sys.executable, *module], stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
            self._socket.setblocking(False)
            self._unread = b""
            asyncio.get_running_loop().add_reader(self._socket, self._read, self._socket)
        return self._socket

    def fork(self, child: Child, descriptors: Sequence[int]) -> int:
        """Returns the worker's id. Raises OSError if the zygote cannot be asked."""
        worker_id = next(self._ids)
        socket.send_fds(self.start(), [link.FORK.pack(worker_id)], descriptors)
        self._children[worker_id] = child
        return worker_id

    def _read(self, connection: socket.socket) -> None:
        try:
            data = connection.recv(2**12)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._lost(connection)
        self._unread += data
        while len(self._unread) >= link.CHILD.size:
            worker_id, has_ended, number = link.CHILD.unpack_from(self._unread)
            self._unread = self._unread[link.CHILD.size :]
            if has_ended:
                self._children.pop(worker_id).ended(number)
            else:
                self._children[worker_id].forked(number)

    def _lost(self, connection: socket.socket) -> None:
        _log.error("the process that workers fork from has ended, so every worker is replaced")
        asyncio.get_running_loop().remove_reader(connection)
        connection.close()
        self._socket = None
        self._process.kill()
        self._process.wait()
        children, self._children = self._children, {}
        for child in children.values():
            child.ended(None)
