"""Which device a worker has, and how tensors get there and back."""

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
                "check CUDA_VISIBLE_DEVICES, which the server counts its GPUs by"
            )
        torch.cuda.set_device(gpu_id)  # or bare "cuda" in a model would mean another worker's GPU
        return torch.device("cuda", gpu_id)
    if gpu_id is not None and torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


class Transfer:
    """Plain, blocking copies. On the CPU, none at all."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.is_host = device.type == "cpu"
        self._pins_inputs = True

    @contextlib.contextmanager
    def unpinned(self) -> Iterator[None]:
        """For trials: torch keeps pinned memory for good, and no request needs their sizes."""
        self._pins_inputs = False
        try:
            yield
        finally:
            self._pins_inputs = True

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
        torch.cuda.synchronize(self._device.index)  # torch is slower to read a device than a number
        # Freeing a pinned buffer after a device fault aborts the process, with replies unsent.
        # So they are freed only here, and one that a reply still uses is held until a later wait.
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
            # Resolved on the device: copy_ would do it on the host, before the data has come.
            tensor = tensor.resolve_conj().resolve_neg()
        return self._pinned_like(tensor).copy_(tensor, non_blocking=True)

    def _pinned_like(self, tensor: torch.Tensor) -> torch.Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._held.append(pinned)
        return pinned


def transfer_for(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
