"""The front's end of the process that workers fork from."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tensorferry.protocol import link

_log = logging.getLogger(__name__)


class Child(Protocol):
    def forked(self, pid: int) -> None: ...

    def ended(self, code: int | None) -> None:
        """With no `code`, the zygote has ended, and the child may still be running."""


class _Order(NamedTuple):
    worker_id: int
    descriptors: Sequence[int]
    closing: contextlib.ExitStack


class Zygote:
    """Starts at the first `fork`, and again if it has ended."""

    pid = -1

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._ids = itertools.count(9000)  # where TorchServe's ids start
        self._children: dict[int, Child] = {}
        self._imports: dict[int, asyncio.Future[bool]] = {}  # those that this zygote was asked for
        # While the zygote imports torch, its socket takes only a few hundred.
        self._unsent: collections.deque[_Order] = collections.deque()

    def start(self) -> socket.socket:
        if self._socket is None:
            ours, theirs = socket.socketpair()
            with theirs:
                module = ["-u", "-m", "tensorferry.worker.zygote", str(theirs.fileno())]
                self._process = subprocess.Popen(
                    [sys.executable, *module], stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
            self.pid = self._process.pid
            ours.setblocking(False)
            self._socket = ours
            self._unread = b""
            asyncio.get_running_loop().add_reader(ours, self._read, ours)
        return self._socket

    def preload(self, what: int) -> asyncio.Future[bool]:
        """Have it import one of `link.IMPORT_*`, before any later fork. False if it has ended."""
        if what not in self._imports:
            connection = self.start()
            self._imports[what] = asyncio.get_running_loop().create_future()
            self._unsent.append(_Order(what, [], contextlib.ExitStack()))
            self._send(connection)
        return self._imports[what]

    def fork(self, child: Child, descriptors: Sequence[int]) -> int:
        """Returns the worker's id. Raises OSError if the zygote cannot be asked."""
        connection = self.start()
        worker_id = next(self._ids)
        with contextlib.ExitStack() as closing:
            copies = []
            for descriptor in descriptors:
                copies.append(os.dup(descriptor))
                closing.callback(os.close, copies[-1])
            self._unsent.append(_Order(worker_id, copies, closing.pop_all()))
        self._children[worker_id] = child
        self._send(connection)
        return worker_id

    def _send(self, connection: socket.socket) -> None:
        """What does not fit now is sent when the zygote next answers, or dropped if it ends."""
        with contextlib.suppress(OSError):
            while self._unsent:
                worker_id, descriptors, closing = self._unsent[0]
                socket.send_fds(connection, [link.FORK.pack(worker_id)], descriptors)
                self._unsent.popleft()
                closing.close()

    def _read(self, connection: socket.socket) -> None:
        try:
            data = connection.recv(2**12)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._lost(connection)
            return
        self._send(connection)
        self._unread += data
        while len(self._unread) >= link.CHILD.size:
            worker_id, has_ended, number = link.CHILD.unpack_from(self._unread)
            self._unread = self._unread[link.CHILD.size :]
            if worker_id in self._imports:
                self._imports[worker_id].set_result(True)
            elif has_ended:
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
        while self._unsent:
            self._unsent.pop().closing.close()
        imports, self._imports = self._imports, {}
        for waiting in imports.values():
            if not waiting.done():
                waiting.set_result(False)
        children, self._children = self._children, {}
        for child in children.values():
            child.ended(None)
