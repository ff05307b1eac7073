"""Where the relay may put a frame of its own among grpcio's."""

from hypothesis import given
from hypothesis import strategies as st

from tensorferry.engines.native.ports.goaway import Frames

DATA, HEADERS, SETTINGS, GOAWAY, CONTINUATION = 0, 1, 4, 7, 9
END_HEADERS = 4


def frame(kind, body=b"", flags=0, stream=0):
    return len(body).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + body


# Each is one frame, or several that nothing may come between.
units = st.one_of(
    st.binary(max_size=20).map(lambda body: frame(DATA, body, stream=1)),
    st.just(frame(DATA, bytes([GOAWAY]) * 300, stream=1)),
    st.just(frame(HEADERS, b"a", END_HEADERS, 1)),
    st.just(frame(HEADERS, b"a", 0, 1) + frame(CONTINUATION, b"b", END_HEADERS, 1)),
)


@given(st.lists(units, max_size=4), st.integers(1, 30))
def test_the_notice_goes_only_between_frames_and_only_once(later, step):
    sent, gaps = b"", []
    for unit in [frame(SETTINGS), *later]:
        sent += unit
        gaps.append(len(sent))
    for end in [*range(min(len(sent), 60)), *gaps]:
        frames = Frames()
        for start in range(0, end, step):
            frames.follow(sent[start : min(start + step, end)])
        expected = frame(GOAWAY, b"\x7f\xff\xff\xff\0\0\0\0") if end in gaps else b""
        assert (frames.notice(), frames.notice()) == (expected, b"")


def test_none_follows_grpcs_own():
    frames = Frames()
    frames.follow(frame(SETTINGS) + frame(GOAWAY, bytes(8)) + frame(DATA, b"a", stream=1))
    assert frames.notice() == b""
