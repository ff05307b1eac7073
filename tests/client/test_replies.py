"""Streams that a healthy server never sends."""

import pytest
import torch

import tensorferry
from tensorferry.client.replies import Assembler
from tensorferry.wire.notices import CHUNKS, notice

MESSAGE = tensorferry.encode(torch.arange(100))
START = notice(CHUNKS, size=len(MESSAGE))
FAILURE = b'{"error": "no luck", "code": "InferenceError", "request_id": "7"}'


@pytest.fixture
def assemble(generated):
    def run(*chunks):
        assembler = Assembler(limit=2000)
        for chunk in chunks:
            assembler.feed(generated[0].PredictionResponse(prediction=chunk).SerializeToString())
        return assembler.result().value

    return run


def test_a_whole_stream(assemble):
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
def test_any_other_stream_is_an_error(assemble, chunks, kind, cause):
    with pytest.raises(kind, match=cause):
        assemble(*chunks)
