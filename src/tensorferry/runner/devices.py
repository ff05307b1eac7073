"""Selects a worker's device, and copies tensors to and from it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from tensorferry.errors import Error
from tensorferry.wire.encoder import Message
from tensorferry.wire.tensors import Array, map_tensors, own_copy


def assigned(gpu_id: int | None) -> torch.device:
    if gpu_id is not None and torch.cuda.is_available():
        if gpu_id >= (count := torch.cuda.device_count()):
            raise Error(
                f"the worker was given GPU {gpu_id}, but torch finds only {count}; "
                "check CUDA_VISIBLE_DEVICES, from which the server takes its number of GPUs"
            )
        torch.cuda.set_device(gpu_id)  # otherwise a plain "cuda" in the model would mean GPU 0
        return torch.device("cuda", gpu_id)
    if gpu_id is not None and torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


class Transfer:
    """Blocking copies between the host and the device. On the CPU, nothing is copied."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.is_host = device.type == "cpu"
        self._pins_inputs = True

    @contextlib.contextmanager
    def unpinned(self) -> Iterator[None]:
        """Do not pin inputs. Trials use odd sizes, and torch would cache their buffers forever."""
        before = self._pins_inputs
        self._pins_inputs = False
        try:
            yield
        finally:
            self._pins_inputs = before

    def to_device(self, value: Any) -> Any:
        return value if self.is_host else map_tensors(value, self._upload)

    def to_host(self, reply: Message, *, snapshot: bool) -> None:
        """Bring the reply's tensors to the host; they are complete once `wait` returns.

        With `snapshot`, the reply then shares no memory with the model.
        """

        def move(array: Array) -> Array:
            if isinstance(array, torch.Tensor) and not array.is_cpu:
                return self._download(array)
            return own_copy(array) if snapshot else array

        if snapshot or not self.is_host:
            reply.move_arrays(move)

    def wait(self) -> None:
        """Block until every copy has arrived."""

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device)

    def _download(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()


class CudaTransfer(Transfer):
    """Non-blocking copies through pinned memory, with one synchronisation for a batch.

    The pinned buffers come from torch's caching host allocator. It hands a buffer out again
    only after the copy that used it has finished, so steady traffic allocates none.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._held: list[torch.Tensor] = []

    def wait(self) -> None:
        torch.cuda.synchronize(self._device.index)  # an index is faster to pass than a device
        # Freeing a pinned buffer after a device fault aborts the process before the replies are
        # sent. So buffers are freed only here, and one that a reply still uses is kept until a
        # later wait.
        buffers = list(map(weakref.ref, self._held))
        self._held.clear()
        self._held += (held for buffer in buffers if (held := buffer()) is not None)

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._pins_inputs and tensor.is_cpu and tensor.layout is torch.strided:
            return self._pinned_like(tensor).copy_(tensor).to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def _download(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device != self._device:
            return tensor.cpu()
        if tensor.is_conj() or tensor.is_neg():
            # Resolve on the device: copy_ would do so on the host, before the data has arrived.
            tensor = tensor.resolve_conj().resolve_neg()
        return self._pinned_like(tensor).copy_(tensor, non_blocking=True)

    def _pinned_like(self, tensor: torch.Tensor) -> torch.Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._held.append(pinned)
        return pinned


def transfer_for(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
