import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorferry import DecodeError
from tensorferry.protocol import frames
from tensorferry.wire.buffers import Buffers


def frame(body, meta=b"", seconds=0.0):
    return frames.head(frames.CALL, len(body), meta, seconds) + body


def read_all(data, steps, allocate=lambda head: Buffers().take(head.size), *, short_cut=False):
    """Each frame's kind, meta, body and seconds. `steps` are the sizes of the first reads."""
    reader = frames.FrameReader(allocate)
    found = []
    while data:
        count = min(steps.pop() if steps else len(data), len(reader.space), len(data))
        reader.space[:count] = data[:count]
        data = data[count:]
        if short_cut and (whole := reader.take_whole(count)):
            found.append(whole)
            continue
        while whole := reader.advance(count):
            head, body = whole
            assert body is None or len(body) == head.size
            found.append(
                (head.kind, head.meta, None if body is None else bytes(body), head.seconds)
            )
            count = 0
    assert not reader.buffered
    return found


def body_of(size):
    return (bytes(range(251)) * (size // 251 + 1))[:size]


SIZES = st.integers(0, 300) | st.integers(16_300, 16_400) | st.integers(0, 40_000)
METAS = st.sampled_from([b"", b"{}", b" " * frames.MAX_META_BYTES])
STEPS = st.lists(st.integers(1, 200))


def test_the_head_is_as_the_docs_say():
    head = frames.head(frames.SHARED, 5, b"{}", 1.0)
    assert head.hex(" ") == "54 46 64 32 04 00 02 00 05" + " 00" * 13 + " f0 3f 7b 7d"


@given(st.lists(st.tuples(METAS, SIZES, st.booleans()), max_size=6), STEPS)
def test_frames_come_whole_however_their_bytes_arrive(plans, steps):
    def allocate(head):
        return Buffers().take(head.size) if head.seconds else None

    data = b"".join(frame(body_of(size), meta, is_kept) for meta, size, is_kept in plans)
    assert read_all(data, steps, allocate) == [
        (frames.CALL, meta, body_of(size) if is_kept else None, is_kept)
        for meta, size, is_kept in plans
    ]


@given(st.lists(st.tuples(METAS, SIZES, st.integers(0, 40)), max_size=6))
def test_the_short_cut_agrees(plans):
    """Each frame comes alone, and some in two pieces."""
    sent = [frame(body_of(size), meta, 0.5) for meta, size, _ in plans]
    steps = []
    for each, (_, _, first) in zip(sent, plans):
        steps += [first, len(each) - first] if 0 < first < 24 else [len(each)]
    expected = [(frames.CALL, meta, body_of(size), 0.5) for meta, size, _ in plans]
    assert read_all(b"".join(sent), steps[::-1], short_cut=True) == expected


@pytest.mark.parametrize("first", [3, 24, 30])
def test_a_frames_rest_is_not_taken_for_a_frame(first):
    """Not even if it is one, or is as long as the frame that was read before."""
    inner = frame(b"inner")
    outer = frame(bytes(max(first - 24, 0)) + inner)
    steps = [len(outer) - first, first, len(outer) - first]
    earlier = frame(bytes(len(outer) - first - 24))
    found = read_all(earlier + outer, steps, short_cut=True)
    assert [body for _, _, body, _ in found] == [earlier[24:], outer[24:]]


@pytest.mark.parametrize("short_cut", [False, True])
@pytest.mark.parametrize("data", [bytes(24), frame(b"", bytes(frames.MAX_META_BYTES + 1))], ids=len)
def test_other_bytes_are_refused_before_anything_is_allocated(data, short_cut):
    with pytest.raises(DecodeError, match="expected a frame"):
        read_all(data, [], pytest.fail, short_cut=short_cut)


def test_a_buffer_is_used_again_only_after_its_last_view():
    buffers = Buffers()
    first = buffers.take(2**20)
    first[:2] = b"ab"
    view = first[:2]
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
