import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorferry import DecodeError
from tensorferry.protocol import frames, leases
from tensorferry.wire.buffers import Buffers


def feed(reader, data, steps):
    whole = None
    while data:
        assert whole is None
        count = min(steps.pop() if steps else len(data), len(reader.space), len(data))
        reader.space[:count], data = data[:count], data[count:]
        whole = reader.advance(count)
    return whole


@given(st.lists(st.tuples(st.integers(0, 40_000), st.booleans())), st.lists(st.integers(1, 200)))
def test_frames_come_whole_however_their_bytes_arrive(plans, steps):
    reader = frames.FrameReader(lambda head: Buffers().take(head.size) if head.seconds else None)
    for size, is_kept in plans:
        message = bytes(range(256)) * (size // 256) + bytes(size % 256)
        data = b"".join(frames.frame(frames.CALL, [memoryview(message)], is_kept, b"t" * 32, 0.5))
        head, got = feed(reader, data, steps)
        assert (head, got) == (
            (frames.CALL, size, is_kept, b"t" * 32, 0.5),
            message if is_kept else None,
        )
        assert not reader.is_mid_frame


def test_other_bytes_are_refused_before_anything_is_allocated():
    with pytest.raises(DecodeError, match="expected a frame"):
        feed(frames.FrameReader(pytest.fail), bytes(64), [])


def test_a_reply_is_whole_though_a_farewell_follows_it():
    reader = frames.FrameReader(lambda head: Buffers().take(head.size))
    data = b"".join(frames.frame(frames.REPLY, [b"answer"]) + frames.frame(frames.DECLINED))
    assert (feed(reader, data, [])[1], reader.has_surplus) == (b"answer", True)


@pytest.mark.parametrize("worker", [("../../run/docker", None), ("a" * 32, 0), ("a" * 32, "80")])
def test_a_lease_can_name_only_a_workers_socket(worker):
    trailer = leases.write_offer(leases.Lease(bytes(32), 1, (worker,), False, 9), "t" * 16)
    with pytest.raises(DecodeError, match="malformed lease"):
        leases.split_offer(memoryview(trailer), "t" * 16)


def test_a_buffer_is_used_again_only_after_its_last_view():
    buffers = Buffers()
    first = buffers.take(2**20)
    first[:2], view = b"ab", first[:2]
    del first
    buffers.take(2**20)[:2] = b"cd"
    assert view == b"ab"
    assert buffers.take(2**20)[:2] == b"cd"


def test_a_forked_child_gets_a_buffer_though_another_thread_was_taking_one():
    program = """
import os, signal
from tensorferry.wire.buffers import Buffers
buffers = Buffers()
buffers._lock.acquire()
if not os.fork():
    signal.alarm(20)
    os._exit(len(buffers.take(2**20)) != 2**20)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
