"""Selects a worker's device, and copies tensors to and from it."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Optional

import torch

from tensorferry.errors import Error
from tensorferry.protocol.segments import DATA_START, SHARE_FROM_BYTES, data_of
from tensorferry.runner.pinning import PinnedSegments
from tensorferry.wire.encoder import Message
from tensorferry.wire.tensors import Array, map_tensors, own_copy

# From the size of a reply to the shared segment that the host will write it into, if there is one.
SegmentFor = Callable[[int], Optional[mmap.mmap]]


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

    def to_host(
        self, reply: Message, *, snapshot: bool, segment_for: SegmentFor | None = None
    ) -> None:
        """Bring the reply's tensors to the host; they are complete once `wait` returns.

        With `snapshot`, the reply then shares no memory with the model.
        """
        if snapshot or not self.is_host:
            self._move(reply, snapshot, segment_for)

    def wait(self) -> None:
        """Block until every copy has arrived."""

    def _move(self, reply: Message, snapshot: bool, segment_for: SegmentFor | None) -> None:
        places = self._places(reply, segment_for) if segment_for else iter(())

        def move(array: Array) -> Array:
            place = next(places, None)
            if isinstance(array, torch.Tensor) and self._is_away(array):
                return self._download(array, place)
            return own_copy(array) if snapshot else array

        reply.move_arrays(move)

    def _places(self, reply: Message, segment_for: SegmentFor) -> Iterator[memoryview]:
        """Where each of the reply's arrays will be sent from, if the device can write there."""
        return iter(())

    def _is_away(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_cpu

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device)

    def _download(self, tensor: torch.Tensor, place: memoryview | None = None) -> torch.Tensor:
        return tensor.cpu()


class CudaTransfer(Transfer):
    """Non-blocking copies through pinned memory, with one synchronisation for a batch.

    The pinned buffers come from torch's caching host allocator. It hands a buffer out again
    only after the copy that used it has finished, so steady traffic allocates none.

    A reply that goes into a pinned segment needs no buffer. Its copy starts at the same moment
    either way, so the model cannot change it later, and a fault has the same suspects.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._held: list[torch.Tensor] = []
        self._segments = PinnedSegments()

    def wait(self) -> None:
        torch.cuda.synchronize(self._device.index)  # an index is faster to pass than a device
        self._segments.release()
        # Freeing a pinned buffer after a device fault aborts the process before the replies are
        # sent. So buffers are freed only here, and one that a reply still uses is kept until a
        # later wait.
        buffers = list(map(weakref.ref, self._held))
        self._held.clear()
        self._held += (held for buffer in buffers if (held := buffer()) is not None)

    def _places(self, reply: Message, segment_for: SegmentFor) -> Iterator[memoryview]:
        size = reply.size
        segment = segment_for(size) if reply.data_size >= SHARE_FROM_BYTES else None
        if segment and len(segment) >= DATA_START + size and self._segments.take(segment, size):
            return reply.places_in(data_of(segment).data)
        return iter(())

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._pins_inputs and tensor.is_cpu and tensor.layout is torch.strided:
            return self._pinned_like(tensor).copy_(tensor).to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def _download(self, tensor: torch.Tensor, place: memoryview | None = None) -> torch.Tensor:
        if tensor.device != self._device:
            return tensor.cpu()
        if tensor.is_conj() or tensor.is_neg():
            # Resolve on the device: copy_ would do so on the host, before the data has arrived.
            tensor = tensor.resolve_conj().resolve_neg()
        if place is None:
            target = self._pinned_like(tensor)
        else:
            target = torch.frombuffer(place, dtype=tensor.dtype).view(tensor.shape)
        return self._start_copy(target, tensor)

    def _start_copy(self, target: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return target.copy_(tensor, non_blocking=True)

    def _pinned_like(self, tensor: torch.Tensor) -> torch.Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._held.append(pinned)
        return pinned


def transfer_for(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
