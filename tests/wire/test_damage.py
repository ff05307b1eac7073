import gzip
import io
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tensorferry import DecodeError, decode, encode
from tests.values import assert_same, values


def written_by(save):
    stream = io.BytesIO()
    save(stream)
    return stream.getvalue()


def message(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="U8", shape=(1,), offsets=(0, 1)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def ours(tensors=None, data=b"", **fields):
    metadata = {"tensorferry": json.dumps({"version": 1, **fields})}
    return message({"__metadata__": metadata, **(tensors or {})}, data)


X = torch.arange(6.0).reshape(2, 3)
LOOKALIKES = [
    (str(X.tolist()).encode(), "JSON or list text"),
    (json.dumps(X.tolist(), indent=2).encode(), "JSON or list text"),
    (b"\xef\xbb\xbf[1, 2]", "JSON or list text"),
    (b'{"data":{"x": 1}}', "JSON or list text"),
    (b"[1]", "JSON or list text"),
    (b'{"error": "no such thing", "code": "InvalidInput"}', "an error reply.*no such thing"),
    (b"Internal Server Error", 'text \\("Internal Server Error"'),
    (written_by(lambda f: torch.save(X, f)), "torch.save"),
    (written_by(lambda f: torch.save(X, f, _use_new_zipfile_serialization=False)), "torch.save"),
    (written_by(lambda f: np.save(f, X)), r"a NumPy \.npy"),
    (written_by(lambda f: np.savez(f, x=X)), r"a NumPy \.npz"),
    (written_by(lambda f: Image.new("RGB", (4, 4)).save(f, "JPEG")), "a JPEG"),
    (written_by(lambda f: Image.new("RGB", (4, 4)).save(f, "PNG")), "a PNG"),
    (gzip.compress(encode(X)), "gzip"),
    (pickle.dumps([1, 2]), "a pickle"),
]


@pytest.mark.parametrize(("data", "name"), LOOKALIKES, ids=[name for _, name in LOOKALIKES])
def test_says_what_the_bytes_seem_to_be(data, name):
    with pytest.raises(DecodeError, match=f"seems to be {name}"):
        decode(data)


BROKEN = [
    (b"", "expected at least 8 bytes, got 0"),
    ("[1, 2]", "expected bytes, got str that seems to be JSON or list text"),
    (np.zeros(1, "datetime64[s]"), "expected bytes, got ndarray"),
    (X.numpy().tobytes(), "24 bytes with no header"),
    (bytes(64), "64 bytes with no header"),
    (encode(X)[:-1], "cut short: expected 216 bytes, got 215"),
    (encode(X)[:50], "cut short: expected 192 bytes for the header alone, got 50"),
    (encode(X) + b"\n", "after its end: expected 216 bytes, got 217"),
    ((2**24 + 1).to_bytes(8, "little") + b"{", "16,777,217 bytes, over the limit"),
    (message(b"{nope"), "not valid JSON"),
    (message(b'{"\xff": 1}'), "not valid JSON"),
    (message(b'{"a": NaN}'), "not valid JSON"),
    (message(b'{"a":' + b"[" * 100_000), "limit of 64"),
    (message(b'{"a": 1, "a": 1}'), 'key "a" more than once'),
    (message({"a": 1}), "expected an object"),
    (message({"a": entry("F128")}), 'got "F128"'),
    (message({"a": entry(shape=[1] * 33)}), "rank 33"),
    (message({"a": entry(shape=[-1])}), "sizes from 0 up"),
    (message({"a": entry(shape=[True])}), "sizes from 0 up"),
    (message({"a": entry(shape=[0, 2**62, 4], offsets=[0, 0])}), "too large"),
    (message({"a": entry(offsets=[0])}), "two data_offsets"),
    (message({"a": entry("F32", [2], [0, 2])}), r"expected 8 bytes for float32 \[2\], got 2"),
    (message({"a": entry(shape=[2**50], offsets=[0, 2**50])}), "cut short"),
    (message({"a": entry(offsets=[1, 2])}, b"xy"), "start at byte 0, got 1"),
    (message({"a": entry(), "b": entry()}, b"x"), "start at byte 1, got 0"),
    (message({"__metadata__": {"tensorferry": 1}}), "object of strings"),
    (message({"__metadata__": {"tensorferry": "[]"}}), "JSON object"),
    (ours(version=2), "version 2.*upgrade"),
    (ours(version="1"), "format version"),
    (ours(value={"tensor": "a"}), "the header lacks it"),
    (ours({"a": entry()}, b"x", value=None), "no place in the value"),
    (ours({"a": entry()}, b"x", value=[{"tensor": "a"}] * 2), "more than once"),
    (ours({"a": entry("I8")}, b"x", value={"bytes": "a"}), "has to be U8"),
    (ours({"a": entry()}, b"\xff", value={"str": "a"}), "not UTF-8"),
    (ours(value={"dict": [["k", 1], ["k", 2]]}), 'key "k" more than once'),
    (ours(value={"dict": [[[], 1]]}), "key of type list"),
    (ours(value={"pickle": "x"}), "malformed"),
    (ours(value={"float": "00"}), "malformed"),
    (ours(value=json.loads("[" * 65 + "]" * 65)), "limit of 64"),
]


@pytest.mark.parametrize(("data", "cause"), BROKEN, ids=[cause for _, cause in BROKEN])
def test_names_the_fault(data, cause):
    with pytest.raises(DecodeError, match=cause):
        decode(data)


def test_unknown_fields_are_ignored():
    data = ours({"a": {**entry(), "new": 1}}, b"\7", value=[{"tensor": "a"}], later={"x": 1})
    assert_same(decode(data), [torch.tensor([7], dtype=torch.uint8)])


def test_nesting_near_the_interpreters_limit_is_refused_too():
    for depth in range(700, 1000, 5):
        tree = "[" * 60 + '{"x":' + "[" * depth + "]" * depth + "}" + "]" * 60
        metadata = {"tensorferry": '{"version":1,"value":' + tree + "}"}
        with pytest.raises(DecodeError):
            decode(message({"__metadata__": metadata}))


def test_a_senders_text_is_quoted_short_and_printable():
    with pytest.raises(DecodeError) as caught:
        decode(message({"\x1b[2J\n\u2028" + "x" * 10_000: 1}))
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 300


@given(values, st.data())
def test_every_truncation_is_refused(value, data):
    whole = encode(value)
    with pytest.raises(DecodeError):
        decode(whole[: data.draw(st.integers(0, len(whole) - 1))])


def assert_refused_or_sound(data):
    try:
        value = decode(data)
    except DecodeError:
        return
    assert_same(decode(encode(value)), value)


@given(values, st.data())
def test_changed_bytes_are_refused_or_give_a_sound_value(value, data):
    damaged = bytearray(encode(value))
    for _ in range(data.draw(st.integers(1, 3))):
        byte = data.draw(st.sampled_from(b'0123456789-,"[]{}\\e\0\xff'))
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = byte
    assert_refused_or_sound(damaged)


words = st.sampled_from(["tensor", "bytes", "str", "int", "float", "dict", "tuple", "a", "U8"])
json_values = st.recursive(
    st.none() | st.integers(-1, 2) | st.just(2**70) | st.just(1.5) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=6,
)


@given(json_values, st.sampled_from(["dtype", "shape", "data_offsets"]))
def test_any_json_in_any_place_is_refused_or_sound(part, field):
    assert_refused_or_sound(ours({"a": entry()}, b"x", value=[part, {"tensor": "a"}]))
    assert_refused_or_sound(message({"a": {**entry(), field: part}}, b"x"))
    assert_refused_or_sound(message({"__metadata__": part}))
