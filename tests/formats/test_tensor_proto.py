import json
import struct

import pytest
import torch

import tensorferry
from tensorferry import DecodeError, EncodeError, TooLarge
from tensorferry.interop.protobuf import integer_field
from tensorferry.interop.tensor_proto import (
    read_tensor_proto,
    write_tensor_proto,
)
from tensorferry.wire.lookalikes import looks_like_tensor_proto
from tests.formats.samples import EXPECTED, assert_holds, good, proto, sample, sized
from tests.values import ALL_DTYPES, assert_same, noise


def read(data, *limit):
    return read_tensor_proto(memoryview(data), *limit)


@pytest.mark.parametrize("name", good("serialize_tensor"))
def test_tensorflows_files_are_read_and_written_byte_for_byte(name):
    data = sample(name)
    assert looks_like_tensor_proto(memoryview(data))
    assert_holds(read(data), EXPECTED[name]["tensor"])
    assert write_tensor_proto(read(data)) == data


@pytest.mark.parametrize("dtype", [*ALL_DTYPES, torch.complex128])
def test_every_dtype_and_view(dtype):
    for tensor in (
        noise(dtype, 3, 200).T,
        noise(dtype),
        noise(dtype, 0, 2),
        noise(dtype, *[1] * 32),
    ):
        data = write_tensor_proto(tensor.conj())
        assert looks_like_tensor_proto(memoryview(data))
        assert_same(read(data), tensor.conj())


@pytest.mark.parametrize(
    ("data", "values"),
    [
        (proto(1, [3], b"\x2d" + struct.pack("<f", 1) + sized(5, struct.pack("<f", 2))), [1, 2, 2]),
        (proto(6, [3], integer_field(7, 2**64 - 128) + integer_field(7, 127)), [-128, 127, 127]),
        (proto(23, [1], integer_field(17, 2**64 - 1)), [2**64 - 1]),
        (proto(18, [2], sized(12, struct.pack("<2d", 1, 2))), [1 + 2j, 1 + 2j]),
        (proto(10, [2], integer_field(11, 256)), [True, True]),
        (proto(4, [1], integer_field(7, 9) + sized(4, b"\x07") + sized(99, b"new")), [7]),
        (proto(7, [3], sized(8, b"a") + sized(8, b"b")), [b"a", b"b", b"b"]),
        (proto(7, [2], sized(4, b"\x02\x01abc")), [b"ab", b"c"]),
        (proto(7, [1, 2]), [[b"", b""]]),
        (b"\x08\x01" + sized(5, bytes(4)), 0),
    ],
)
def test_the_other_ways_to_store_values(data, values):
    assert looks_like_tensor_proto(memoryview(data))
    value = read(data)
    assert (value if isinstance(value, list) else value.tolist()) == values


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (proto(1, [2], sized(4, bytes(16))), "expected 8 bytes .* got 16; .* probably float64"),
        (proto(1, [2], sized(4, bytes(8)))[:-1], "cut short"),
        (proto(1, [1], sized(5, bytes(12))), "expected 4 bytes"),
        (proto(1, [2], sized(6, bytes(16))), "would read as all zeros"),
        (proto(4, [1], integer_field(7, 300)), "fit uint8, got 300"),
        (proto(3, [1], sized(7, b"\x80")), "malformed integer"),
        (proto(7, [1], sized(8, b"a") * 2), "expected 1 strings"),
        (proto(1, [-1]), "sizes from 0 up"),
        (proto(1, [1] * 33), "rank 33"),
        (proto(21, []), "variant"),
        (b"\x08\x01\x12\x02\x18\x01", "unknown rank"),
    ],
)
def test_damage(data, cause):
    with pytest.raises(DecodeError, match=cause):
        read(data)


def test_a_few_bytes_cannot_ask_for_much():
    repeated = proto(7, [2**16], sized(8, bytes(2**16)))
    for data in (proto(1, [2**26 + 9]), proto(7, [2**40, 0]), proto(1, [2**62, 0]), repeated):
        with pytest.raises(TooLarge):
            read(data)
    assert read(proto(1, [25]), 100).shape == (25,)
    with pytest.raises(TooLarge, match=r"at most 100 bytes .* got 104"):
        read(proto(1, [26]), 100)


def test_only_one_tensor_can_be_written():
    with pytest.raises(EncodeError, match="got dict"):
        write_tensor_proto({"x": torch.ones(1)})


def test_no_message_or_json_looks_like_one():
    # Only a header whose length starts with the byte 08 could.
    for length in range(8, 2**24, 256):
        assert not looks_like_tensor_proto(memoryview(length.to_bytes(8, "little") + b'{"'))
    for data in (b"", b"\x08", json.dumps([1]).encode(), b"\x08\x08\x12\x07pytorch"):
        assert not looks_like_tensor_proto(memoryview(data))
    with pytest.raises(DecodeError, match="seems to be a TensorFlow TensorProto"):
        tensorferry.decode(sample("serialize_tensor/float32.pb"))
