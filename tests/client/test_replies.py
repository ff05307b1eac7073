"""Streams that a healthy server never sends."""

import pytest
import torch

import tensorferry
from tensorferry.client.grpc.transport import GrpcTransport
from tensorferry.client.memory import Memory
from tensorferry.client.runtimes import run_now
from tensorferry.protocol.notices import CHUNKS, notice
from tensorferry.wire.encoder import Message

MESSAGE = tensorferry.encode(torch.arange(100))
START = notice(CHUNKS, size=len(MESSAGE))
FAILURE = b'{"error": "no luck", "code": "InferenceError", "request_id": "7"}'


class Replaying:
    def __init__(self, chunks):
        self.chunks = chunks

    async def stream(self, call, message, version):
        for chunk in self.chunks:
            yield memoryview(chunk)


def assemble(*chunks):
    transport = GrpcTransport(Replaying(chunks), Memory(False, 2000, "torch"))
    return run_now(transport._in_chunks(None, Message(None), {}, "")).value


def test_a_whole_stream():
    assert torch.equal(assemble(START + MESSAGE[:9], MESSAGE[9:]), torch.arange(100))


@pytest.mark.parametrize(
    ("chunks", "kind", "cause"),
    [
        ([], tensorferry.Unavailable, "broke off"),
        ([START, MESSAGE[:-1]], tensorferry.Unavailable, "broke off after 991 of 992"),
        ([START, MESSAGE, b"x"], tensorferry.DecodeError, "past its reply"),
        ([MESSAGE, MESSAGE], tensorferry.DecodeError, "past its reply"),
        ([START, MESSAGE[: -len(FAILURE)], FAILURE], tensorferry.InferenceError, "no luck"),
        ([notice(CHUNKS, size=2**50)], tensorferry.TooLarge, "max_reply_bytes"),
        ([notice(CHUNKS, size=-1)], tensorferry.DecodeError, "malformed"),
    ],
    ids=["empty", "short", "long", "twice", "failure", "huge", "negative"],
)
def test_any_other_stream_is_an_error(chunks, kind, cause):
    with pytest.raises(kind, match=cause):
        assemble(*chunks)
