"""How much memory is pinned, and when it is freed. Without a GPU, plain memory stands in."""

import weakref

import pytest
import torch

from tensorferry import encode
from tensorferry.runner import devices
from tensorferry.wire.encoder import Message
from tests.handler.asking import ask


@pytest.fixture
def pinned(gpu_id, monkeypatch):
    """Weak references to the pinned buffers, and the bytes in use as each was made."""
    buffers, in_use, empty = [], [], torch.empty

    def noted(*args, pin_memory=False, **options):
        tensor = empty(*args, pin_memory=pin_memory and gpu_id is not None, **options)
        if pin_memory:
            buffers.append(weakref.ref(tensor))
            in_use.append(sum(buffer().nbytes for buffer in buffers if buffer() is not None))
        return tensor

    monkeypatch.setattr(torch, "empty", noted)
    if gpu_id is None:
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
        monkeypatch.setattr(devices, "transfer_for", as_if_on_a_gpu)
    return buffers, in_use


def as_if_on_a_gpu(device):
    transfer = devices.CudaTransfer(device)
    transfer.is_host = False
    return transfer


def test_loading_pins_no_more_than_a_full_batch_needs(pinned, on_device):
    example = torch.rand(1, 1000)
    worker = on_device(lambda x: x.sum(1), example, batch=4)
    ask(worker, *[example] * 4)
    assert 4 * example.nbytes <= max(pinned[1]) < 5 * example.nbytes


def test_a_buffer_is_freed_only_when_the_device_is_known_to_work(pinned, gpu_id):
    device = devices.assigned(gpu_id)
    transfer, reply = devices.transfer_for(device), Message(torch.ones(3, device=device))
    reply.move_arrays(transfer._download)
    transfer.wait()
    assert reply.to_bytes() == encode(torch.ones(3))
    [buffer], _ = pinned
    del reply
    assert buffer() is not None
    transfer.wait()
    assert buffer() is None
