"""The process that the native server's workers fork from, so that they share one import of torch.

A child cannot use CUDA or a thread pool that its parent has started. So nothing here may run a
tensor operation or ask about GPUs. Nor may it import TorchServe's BaseHandler, which imports
whichever accelerator libraries are installed, and those start threads and CUDA.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import mmap
import os
import select
import signal
import socket
import sys
from typing import NoReturn
from unittest import mock

import numpy as np
import psutil
import torch

from tensorferry.protocol import link
from tensorferry.torch_internals import EXPORT_MODULES
from tensorferry.worker import log
from tensorferry.worker.loop import Worker

# What most workers would otherwise each import for themselves.
_SHARED_MODULES = (
    "tensorferry.worker.torchserve.host",
    "tensorferry.runner.loading",
    "tensorferry.runner.startup",
)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    os.setpgid(0, 0)  # so that it can still end what its workers started, if the front's group dies
    import_usual()
    _set_linux_option(_PR_SET_CHILD_SUBREAPER, 1)  # so that a worker's orphans can be found
    front = socket.socket(fileno=int(sys.argv[1]))
    gc.freeze()  # or each worker's collector would write to every shared page
    try:
        with contextlib.suppress(ConnectionError):
            _serve(front)
    finally:  # the front has ended
        signal.set_wakeup_fd(-1)  # its socket is closed
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    os._exit(0)  # torch is slow to unload


def _serve(front: socket.socket) -> None:
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    events = select.poll()  # select.select fails on a descriptor above 1023, as a busy front's is
    events.register(front, select.POLLIN)
    events.register(woken, select.POLLIN)
    children: dict[int, int] = {}  # the workers' ids, by pid
    while True:
        if woken.fileno() in dict(events.poll()):
            woken.recv(2**12)
            _reap(front, children)
            continue
        message, descriptors, _, _ = socket.recv_fds(front, link.FORK.size, 3)
        if not message:
            return
        [worker_id] = link.FORK.unpack(message)
        if worker_id == link.IMPORT_EXPORT:
            import_export()
        if worker_id in (link.IMPORT_USUAL, link.IMPORT_EXPORT):
            front.sendall(link.CHILD.pack(worker_id, False, 0))
        elif pid := _fork(descriptors, inherited=[front, woken, waker]):
            children[pid] = worker_id
            front.sendall(link.CHILD.pack(worker_id, False, pid))
        else:
            front.sendall(link.CHILD.pack(worker_id, True, os.EX_OSERR))


def import_usual() -> None:
    for name in _SHARED_MODULES:
        importlib.import_module(name)


def import_export() -> None:
    # If one of the modules asks whether there is a GPU, this keeps that from starting CUDA.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        for name in EXPORT_MODULES:
            with contextlib.suppress(Exception):  # a worker that needs it reports the error
                importlib.import_module(name)
    gc.freeze()


def _fork(descriptors: list[int], inherited: list[socket.socket]) -> int | None:
    """The worker's pid. If the system has no room for one, the other workers have to go on."""
    try:
        return os.fork() or _be_worker(descriptors, inherited)
    except OSError as error:
        with contextlib.suppress(OSError):
            log.write(f"no process could be started for a worker: {error}")
        return None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _reap(front: socket.socket, children: dict[int, int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in children:
                code = os.waitstatus_to_exitcode(ended[1])
                front.sendall(link.CHILD.pack(children.pop(ended[0]), True, code))


def _set_linux_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _be_worker(descriptors: list[int], inherited: list[socket.socket]) -> NoReturn:
    code = 1
    try:
        _set_linux_option(_PR_SET_PDEATHSIG, signal.SIGKILL)  # even if it hangs in a call
        os.setpgid(0, 0)  # so that its children can be ended with it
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
