"""The process that the native server's workers fork from, so that they share one import of torch.

A child cannot use CUDA or a thread pool that its parent has started. So nothing here may run a
tensor operation or ask about GPUs. Nor may it import TorchServe's BaseHandler, which imports
whichever accelerator libraries are installed, and those start threads and CUDA.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import mmap
import os
import select
import signal
import socket
import sys
from typing import NoReturn

import numpy as np
import torch

from tensorferry.hosts.torchserve import log
from tensorferry.protocol import link
from tensorferry.worker.loop import Worker

# What most workers would otherwise each import for themselves.
_SHARED_MODULES = (
    "unittest.mock",
    "tensorferry.hosts.torchserve.host",
    "tensorferry.runner.loading",
    "tensorferry.runner.startup",
)


def main() -> None:
    for name in _SHARED_MODULES:
        importlib.import_module(name)
    front = socket.socket(fileno=int(sys.argv[1]))
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    gc.freeze()  # or each worker's collector would write to every shared page
    children: dict[int, int] = {}  # the workers' ids, by pid
    try:
        while True:
            if front not in select.select([front, woken], [], [])[0]:
                woken.recv(2**12)
                _reap(front, children)
                continue
            message, descriptors, _, _ = socket.recv_fds(front, link.FORK.size, 3)
            if not message:
                return
            if (pid := os.fork()) == 0:
                _be_worker(descriptors, inherited=[front, woken, waker])
            for descriptor in descriptors:
                os.close(descriptor)
            [children[pid]] = link.FORK.unpack(message)
            front.sendall(link.CHILD.pack(children[pid], False, pid))
    except ConnectionError:
        pass
    finally:  # the front has ended
        for pid in children:
            os.kill(pid, signal.SIGKILL)


def _reap(front: socket.socket, children: dict[int, int]) -> None:
    while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] in children:
            code = os.waitstatus_to_exitcode(ended[1])
            front.sendall(link.CHILD.pack(children.pop(ended[0]), True, code))


def _be_worker(descriptors: list[int], inherited: list[socket.socket]) -> NoReturn:
    code = 1
    try:
        connection, page, output = descriptors
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in inherited:
            each.close()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output, stream.fileno())
        os.set_inheritable(connection, False)
        shared = mmap.mmap(page, 0)
        os.close(page)
        os.close(output)
        # Otherwise every worker would draw the same random numbers.
        torch.default_generator.seed()
        np.random.seed()
        Worker(socket.socket(fileno=connection), shared).serve()
        code = 0
    except BaseException as cause:  # such as sys.exit in a handler
        with contextlib.suppress(OSError):
            log.write("this worker ends", cause)
    finally:
        os._exit(code)


if __name__ == "__main__":
    main()
