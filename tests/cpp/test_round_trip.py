"""Python to C++ and back, and values that start in C++."""

import json
import math
import struct

import pytest
import safetensors.torch
import torch
from hypothesis import given

from tensorferry import decode, encode
from tests.cpp.codec import Thrown, description
from tests.values import ALL_DTYPES, assert_same, noise, values
from tests.wire.test_format import GOLDEN, GOLDEN_FILES

X = torch.arange(6.0).reshape(2, 3)
every_dtype = pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)


def assert_survives(cpp, value):
    message = encode(value)
    assert cpp.sees(message) == description(value)
    assert_same(decode(cpp("echo", message)), value)


def nested_dicts(depth):
    return {"k": nested_dicts(depth - 1)} if depth else X


@every_dtype
def test_every_dtype_and_edge_shape(cpp, dtype):
    for shape in [(3, 5, 7), (), (1,), (0,), (2, 0, 3), (1,) * 32]:
        tensor = noise(dtype, *shape)
        assert cpp.sees(encode(tensor)) == description(tensor)
        assert cpp("echo", encode(tensor)) == encode(tensor)


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_files_are_read_and_rewritten_byte_for_byte(cpp, name):
    data = (GOLDEN_FILES / f"{name}.safetensors").read_bytes()
    assert cpp.sees(data) == description(GOLDEN[name])
    assert cpp("echo", data) == data


@given(values)
def test_any_value_survives(cpp, value):
    assert_survives(cpp, value)


AWKWARD = {
    "ints": [sign * (2**bits + by) for sign in (1, -1) for bits in (53, 63) for by in (-1, 0, 1)],
    "floats": [-0.0, 5e-324, 1.7976931348623157e308, 1e15, 1e22, 2.0**70, -math.inf],
    "NaN with a payload": struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0],
    "text": ["", '"\\/\0\n\x7f', "é" * 1024, "é" * 1025, "\U0001f600", "\ud83d" + "\ude00", b""],
    "keys": dict.fromkeys((None, True, 0, 0.5, 2**80, 2.0**81, math.nan, math.inf, ""), X),
    "long and broken keys": {"k" * 2000: X, chr(0xD800): X, chr(0xD801): X},
    "colliding paths": {"a": [X], "a.0": X + 1, "a.0~1": X + 2, "__metadata__": X + 3},
    "deepest": nested_dicts(64),
    "widest empty": torch.empty(0, 2**60, dtype=torch.float32),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_values_survive(cpp, name):
    assert_survives(cpp, AWKWARD[name])


def test_the_programs_locale_changes_nothing(cpp):
    message = encode([torch.zeros(2000), 1234.5, 1234567, 2**60])
    assert cpp("echo in another locale", message) == message


def test_named_tensors_come_in_header_order(cpp):
    value = {"z": X.char(), "states": (X, X + 1), "a": X.double(), "note": "no tensor"}
    expected = {"a": X.double(), "states.0": X, "states.1": X + 1, "z": X.char()}
    assert_same(decode(cpp("named", encode(value))), expected)
    assert_same(decode(cpp("named", encode(X))), {"tensor": X})


def test_stock_safetensors_is_read_and_reads_ours(cpp):
    table = {str(dtype): noise(dtype, 3) for dtype in ALL_DTYPES}
    back = safetensors.torch.load(cpp("echo", safetensors.torch.save(table, {"format": "pt"})))
    assert_same(sorted(back.items()), sorted(table.items()))


def test_tensors_borrow_the_message_and_keep_it_alive(cpp):
    facts = decode(cpp("lifetime", encode([X + 9, X])))
    assert_same(facts.pop("doubled in place"), X.flatten() * 2)
    assert facts == {"borrowed": True, "alive while held": True, "freed afterwards": True}


@every_dtype
def test_a_view_is_written_as_its_own_elements(cpp, dtype):
    x = noise(dtype, 3, 4, 6, 64)  # enough for torch's special path for transposed matrices
    expected = {
        "permuted": x.permute(3, 1, 0, 2),
        "transposed": x.flatten(0, 2).t(),
        "sliced": x[..., 1::2],
        "row": x[1],
        "element": x[1, 1, 1, 1],
        "expanded": x[0, 0, 0].expand(3, -1),
        "channels last": x,
    }
    if dtype.is_complex:
        expected |= {"conjugated": x.conj(), "negated": x._neg_view(), "requiring grad": x}
    assert_same(decode(cpp("views", encode(x))), expected)


def test_values_made_in_cpp(cpp):
    assert cpp("sample", b"bare") == (GOLDEN_FILES / "bare.safetensors").read_bytes()
    assert decode(cpp("sample", b"deepest")) == json.loads("[" * 64 + "null" + "]" * 64)
    structure = {
        "x": X,
        "pair": ("text", [1, 2.0, True, None]),
        7: b"\0\xff",
        None: [-(2**63), 2**64, -math.inf],
    }
    assert_same(decode(cpp("sample", b"structure")), structure)


UNSENDABLE = {
    "too deep": "nested past the limit of 64",
    "undefined": '"a.0" is an undefined tensor',
    "complex128": "the value has dtype ComplexDouble",
    "sparse": "has layout Sparse; send its to_dense",
    "quantized": "is quantized",
    "meta": "meta device",
    "rank 33": "rank 33, over the limit of 32",
    "huge": "too large for a message",
    "huge together": '"1" has shape .* too large for a message',
    "equal keys": "has the key float 1 more than once",
    "tensor key": "a key of type tensor",
    "binary string": "not UTF-8; send Bytes",
    "bad big int": 'expected hexadecimal, got "twelve"',
    "long header": "over the limit of 16777216",
}


@pytest.mark.parametrize("name", UNSENDABLE)
def test_what_cannot_be_sent_is_named(cpp, name):
    with pytest.raises(Thrown, match=f"^EncodeError: .*{UNSENDABLE[name]}"):
        cpp("sample", name.encode())


def test_parts_are_looked_up_by_key_and_index(cpp):
    for states in ([None, X], (None, X)):
        assert_same(decode(cpp("look up", encode({0: 1, "states": states}))), X)


def test_a_loop_over_part_of_a_temporary_does_not_dangle(cpp):
    assert_same(decode(cpp("loop", encode({"states": [[X, "a"]]}))), [X, "a"])


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (X, "expected dict, got tensor"),
        ({"a": 1, 2: 3}, 'expected the key "states", got the keys ["a", 2]'),
        ({"states": "ab"}, "expected list, got str"),
        ({"states": [X]}, "expected an index under 1, got 1"),
        ({"states": [X, 1.5]}, "expected tensor, got float"),
    ],
)
def test_a_wrong_look_up_says_what_is_there(cpp, value, text):
    with pytest.raises(Thrown) as caught:
        cpp("look up", encode(value))
    assert str(caught.value) == f"Error: {text}"
