"""A reply goes from the device straight into a shared segment, which is pinned meanwhile."""

import weakref

import pytest
import torch

from tensorferry import decode
from tensorferry.protocol.segments import Segment, data_of
from tensorferry.runner import devices, pinning
from tensorferry.wire.encoder import Message
from tests.handler.gpu import late
from tests.handler.gpu.marks import on_gpu
from tests.served.helpers import eventually
from tests.values import ALL_DTYPES, assert_same, noise

SIZE = 2**18


@pytest.fixture
def driver(monkeypatch):
    driver = late.install(monkeypatch.setattr)
    yield driver
    monkeypatch.setattr(pinning, "_MAX_IDLE_S", 0)
    assert eventually(lambda: not driver.pinned)
    assert driver.mistakes == []


@pytest.fixture
def transfer(gpu_id, request, monkeypatch):
    monkeypatch.setattr(pinning, "_SWEEP_S", 0.01)
    if gpu_id is None:
        request.getfixturevalue("driver")
    device = devices.assigned(gpu_id)
    torch.ones(1, device=device)  # a model has run by the time of its reply
    return devices.transfer_for(device)


def started(transfer, value, segment, snapshot=False):
    reply = Message(value)
    transfer.to_host(reply, snapshot=snapshot, segment_for=lambda size: segment.mapping)
    return reply


def sent(transfer, value, segment):
    """What the caller reads, and whether the device itself wrote it there."""
    transfer.wait()  # which frees earlier buffers
    reply = started(transfer, value, segment)
    is_direct = not transfer._held
    transfer.wait()
    reply.write_into(segment.data)
    return decode(bytes(segment.data[: reply.size])), is_direct


def ways(transfer, segment, count, size=SIZE):
    found = []
    for _ in range(count):
        x = torch.rand(size // 4, device=transfer._device)
        answer, is_direct = sent(transfer, x, segment)
        assert_same(answer, x.cpu())
        found.append(is_direct)
    return found


def test_a_segment_is_pinned_from_its_second_reply_on(transfer):
    assert ways(transfer, Segment(2 * SIZE), 3) == [False, True, True]


def test_any_value_arrives_whole(transfer):
    segment, device = Segment(2 * SIZE), transfer._device
    ways(transfer, segment, 2)
    value = {str(dtype): noise(dtype, 5, 7) for dtype in ALL_DTYPES}
    value |= {"large": torch.rand(SIZE // 32, 8), "scalar": torch.rand(()), "none": torch.rand(0)}
    value["z"] = torch.randn(4, dtype=torch.complex64)
    given = {name: x if x.dtype is torch.int16 else x.to(device) for name, x in value.items()}
    for each in (value, given):
        z = each["z"]
        each |= {"large": each["large"].T, "conj": z.conj(), "wide": each["scalar"].expand(3, 2)}
    answer, is_direct = sent(transfer, {**given, "bytes": b"abc"}, segment)
    assert is_direct
    assert_same(answer, {**value, "bytes": b"abc"})


def test_the_next_pass_may_overwrite_the_output(transfer):
    segments = [Segment(2 * SIZE) for _ in range(3)]
    for segment in segments:
        ways(transfer, segment, 2)
    output = torch.empty(SIZE // 4, device=transfer._device), torch.empty(3, dtype=torch.int16)
    replies = []
    for number, segment in enumerate(segments):
        if output[0].is_cuda:
            torch.cuda._sleep(10**7)
        replies.append(started(transfer, [x.fill_(number) for x in output], segment, snapshot=True))
    transfer.wait()
    for number, (reply, segment) in enumerate(zip(replies, segments)):
        reply.write_into(segment.data)
        for message in (segment.data[: reply.size], reply.to_bytes()):
            assert [x.unique().tolist() for x in decode(message)] == [[number]] * 2


def test_a_stock_worker_pins_its_callers_segment_too(transfer, subclass, gpu_id):
    worker, segment = (
        subclass("def forward(self, x): return x + 1", gpu_id=gpu_id),
        Segment(2 * SIZE),
    )
    for _ in range(3):
        x = torch.rand(SIZE // 4)
        request = Message(x, {"accept": 2 * SIZE, "reply_to": list(segment.reference)})
        [notice] = worker.batch(request.to_bytes())
        assert len(notice) < 1000
        assert_same(decode(bytes(segment.data[: Message(x).size])), x + 1)
    assert len(worker.runner.transfer._segments._pins) == 1


def test_a_segment_that_is_too_small_is_left_alone(transfer):
    segment, x = Segment(SIZE), torch.rand(SIZE // 4, device=transfer._device)
    assert ways(transfer, segment, 2, SIZE // 2) == [False, True]
    reply = started(transfer, x, segment)
    transfer.wait()
    assert_same(decode(reply.to_bytes()), x.cpu())


def test_pinned_memory_is_limited(transfer, monkeypatch):
    assert ways(transfer, Segment(5 * SIZE), 2) == [False, False]
    monkeypatch.setattr(pinning, "_MAX_BYTES", 3 * SIZE)
    assert ways(transfer, Segment(2 * SIZE), 2) == [False, True]
    assert ways(transfer, Segment(2 * SIZE), 2) == [False, False]


def test_a_closed_segment_stays_mapped_until_it_is_unpinned(transfer, monkeypatch):
    segment = Segment(2 * SIZE)
    ways(transfer, segment, 2)
    reply = started(transfer, torch.rand(SIZE // 4, device=transfer._device), segment)
    mapping = weakref.ref(segment.mapping)
    segment.close()
    del segment, reply
    sweeps = []
    with monkeypatch.context() as patch:
        patch.setattr(pinning, "_MAX_IDLE_S", 0)
        real = pinning.time.sleep
        patch.setattr(pinning, "time", Clock(lambda seconds: sweeps.append(real(seconds))))
        assert eventually(lambda: len(sweeps) > 2)
        assert list(transfer._segments._pins) == [mapping()]  # as its copy has not arrived
        transfer.wait()
        assert eventually(lambda: mapping() is None)
    assert ways(transfer, Segment(2 * SIZE), 2) == [False, True]  # often at the same address


class Clock:
    monotonic = staticmethod(pinning.time.monotonic)

    def __init__(self, sleep):
        self.sleep = sleep


@pytest.mark.parametrize("gpu_id", [None])
def test_a_refusal_leaves_the_usual_way_and_is_not_asked_again(transfer, driver):
    driver.refuses = True
    assert ways(transfer, Segment(2 * SIZE), 4) == [False] * 4
    assert driver.asked == 1


@on_gpu
@pytest.mark.parametrize("gpu_id", [0])
def test_a_real_refusal_fails_no_later_kernel(transfer):
    segment, other = Segment(2 * SIZE), pinning.PinnedSegments()
    assert [other.take(segment.mapping, SIZE) for _ in range(2)] == [False, True]
    assert torch.from_numpy(data_of(segment.mapping)).is_pinned()
    assert ways(transfer, segment, 3) == [False] * 3  # CUDA does not pin a range twice
