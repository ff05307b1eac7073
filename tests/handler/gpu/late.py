"""Stands in for a GPU and its driver. As on a GPU, a copy arrives only when it is waited for."""

import ctypes
from pathlib import Path

import torch

from tensorferry.runner import devices, pinning

CONTEXT = 0x7F00_0000_1000


def file_at(address):
    """The inode of what is mapped there."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= address < stop:
            return line.split()[4]
    return None


class Driver:
    def __init__(self):
        self.pinned = {}  # the size and the file, by address
        self.asked = 0
        self.refuses = False
        self.mistakes = []
        self._context = None

    def cuCtxGetCurrent(self, pointer):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_void_p))[0] = CONTEXT
        return 0

    def cuCtxSetCurrent(self, context):
        self._context = context.value
        return 0

    def cuMemHostRegister_v2(self, start, size, flags):
        self.asked += 1
        if self.refuses or start.value in self.pinned:
            return 1
        self.pinned[start.value] = size.value, file_at(start.value)
        return 0

    def cuMemHostUnregister(self, start):
        if self._context != CONTEXT or self.pinned[start.value][1] != file_at(start.value):
            self.mistakes.append("unpinned without its context, or after it was unmapped")
        del self.pinned[start.value]
        return 0

    def holds(self, tensor):
        start = tensor.data_ptr()
        return any(
            at <= start and start + tensor.nbytes <= at + size and file == file_at(start)
            for at, (size, file) in list(self.pinned.items())
        )


class LateCopies(devices.CudaTransfer):
    """Every tensor counts as one on the device, except those of dtype int16."""

    has_failed = False

    def __init__(self, device):
        super().__init__(device)
        self.is_host = False
        self._copies = []

    def wait(self):
        if self.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")
        while self._copies:
            target, values = self._copies.pop(0)
            is_buffer = any(target is buffer for buffer in self._held)
            assert is_buffer or pinning._driver().holds(target), "a copy into unpinned memory"
            target.copy_(values)
        super().wait()

    def _is_away(self, tensor):
        return tensor.dtype is not torch.int16

    def _upload(self, tensor):
        return tensor.clone()

    def _start_copy(self, target, tensor):
        self._copies.append((target, tensor.clone()))
        return target

    def _pinned_like(self, tensor):
        self._held.append(torch.zeros(tensor.shape, dtype=tensor.dtype))
        return self._held[-1]


def install(set_attribute):
    driver = Driver()
    set_attribute(pinning, "_driver", lambda: driver)
    set_attribute(devices, "transfer_for", LateCopies)
    set_attribute(torch.cuda, "synchronize", lambda device: None)
    return driver
