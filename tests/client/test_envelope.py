"""Our hand-framed messages against real protobuf."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorferry import DecodeError
from tensorferry.client.grpc import envelope
from tensorferry.protocol.clocks import STAMP, STAMP_FIELD

# Around each size at which a varint grows.
payloads = st.builds(
    lambda edge, step: b"x" * max(0, edge + step),
    st.sampled_from([0, 2**7, 2**14, 2**21]),
    st.integers(-16, 2),
)


@given(model=st.text(), version=st.text(), data=payloads)
def test_protobuf_reads_a_request(generated, model, version, data):
    prefix = envelope.request_prefix(model, version, len(data))
    request = generated[0].PredictionsRequest.FromString(prefix + data)
    assert (request.model_name, request.model_version) == (model, version)
    assert dict(request.input) == {"data": data}
    assert len(prefix) % 8 == 0


def test_protobuf_reads_the_deadline_before_a_request(generated):
    stamp = STAMP.pack(b"0123456789", 1.0, 2.0)
    field = envelope.field_prefix(STAMP_FIELD, len(stamp)) + stamp
    request = generated[0].PredictionsRequest.FromString(
        field + envelope.request_prefix("m", "", 3) + b"abc"
    )
    assert dict(request.input) == {"deadline": stamp, "data": b"abc"}
    assert len(field) % 8 == 0


@given(fields=st.dictionaries(st.text(), st.binary(), max_size=4))
def test_protobuf_reads_raw_fields(generated, fields):
    data = envelope.request_of_fields("m", "1", fields)
    assert dict(generated[0].PredictionsRequest.FromString(data).input) == fields


@given(data=payloads, sequence=st.none() | st.text())
def test_we_read_protobufs_response(generated, data, sequence):
    response = generated[0].PredictionResponse(prediction=data, sequence_id=sequence)
    unknown_fields = b"\x20\x96\x01" + b"\x29" + bytes(8) + b"\x35" + bytes(4)
    assert envelope.prediction_in(response.SerializeToString() + unknown_fields) == data


@pytest.mark.parametrize("response", [b"\x0a\x05abc", b"\x0a", b"\x0f", b"\x80" * 20])
def test_a_broken_response_is_refused(response):
    with pytest.raises(DecodeError):
        envelope.prediction_in(response)
