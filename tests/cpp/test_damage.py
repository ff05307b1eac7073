"""Damaged and unusual buffers, under AddressSanitizer, with Python's decode as the judge."""

import json
import os
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorferry import DecodeError, InvalidInput, decode, encode
from tensorferry.protocol.failures import write_failure
from tests.cpp.codec import Thrown, description
from tests.values import assert_same
from tests.wire import test_damage as python_cases
from tests.wire.test_damage import entry, json_values, message, ours

MUTATIONS = int(os.environ.get("TENSORFERRY_CPP_MUTATIONS", 4000))
X = torch.arange(6.0).reshape(2, 3)


def with_tree(text):
    """A message whose structure is this JSON, exactly as written."""
    return message({"__metadata__": {"tensorferry": '{"version":1,"value":' + text + "}"}})


def with_keys(*keys):
    return with_tree('{"dict":[' + ",".join(f"[{key},0]" for key in keys) + "]}")


def holding_text(data):
    return ours({"a": entry("U8", [len(data)], [0, len(data)])}, data, value={"str": "a"})


def assert_agrees(cpp, data):
    """Both refuse the buffer, or both read the same value. Returns whether they read it."""
    try:
        value = decode(data)
    except DecodeError:
        with pytest.raises(Thrown, match=r"^(Decode|Server)Error"):
            cpp("named", data)
        return False
    assert cpp.sees(data) == description(value)
    assert_same(decode(cpp("echo", data)), value)
    return True


BROKEN = [
    (b"", "expected at least 8 bytes, got 0"),
    (X.numpy().tobytes(), "24 bytes with no header"),
    (b"\xff" * 8 + b"{}", "10 bytes with no header"),
    (b'{"code": 404, "message": "Model not found"}', "no header.*Model not found"),
    (b'{"error": "cut sho', "an error reply is not valid JSON"),
    (encode(X)[:-1], "cut short: expected 216 bytes, got 215"),
    (encode(X)[:50], "cut short: expected 192 bytes for the header alone, got 50"),
    (encode(X) + b"\n", "after its end: expected 216 bytes, got 217"),
    (message(b"{}".ljust(2**24 + 1)), "16777217 bytes, over the limit of 16777216"),
    (message(b"[]"), "header to be a JSON object"),
    (message(b"{}\0"), "expected the end at byte 2"),
    (message(b"\xef\xbb\xbf{}"), "expected a value at byte 0"),
    (message(b'{"\xed\xa0\x80": 1}'), "not UTF-8"),
    (message(b'{"a\\'), "expected an escape"),
    (message(b'{"\\u12'), "four hexadecimal digits"),
    (message(b'{"a":' + b"[" * 100_000), "header is nested past the limit"),
    (message(b'{"a": 1, "\\u0061": 1}'), 'key "a" more than once'),
    (message(b'{"a": {"new": [{"b": 1, "b": 1}]}}'), 'key "b" more than once'),
    (with_tree('1,"value":2'), 'metadata has the key "value" more than once'),
    (message({"a": entry("F128")}), 'got "F128"'),
    (message({"a": entry(shape=[1] * 33)}), "rank 33 is over the limit of 32"),
    (message({"a": entry(shape=[-1, -1])}), "sizes from 0 up in shape, got -1"),
    (message({"a": entry(shape=[1.0])}), "sizes from 0 up in shape, got float"),
    (message({"a": entry(shape=[2**64 + 1])}), "sizes from 0 up in shape, got big int"),
    (message({"a": entry("U8", [2**32, 2**32], [0, 0])}), "too large for any tensor"),
    (message({"a": entry("F64", [2**61], [0, 0])}), "too large for any tensor"),
    (message({"a": entry("U8", [0, 2**62, 2], [0, 0])}), "too large for any tensor"),
    (message({"a": entry("U8", [2**63 - 1], [0, 2**63 - 1])}), "cut short: expected 922337"),
    (message({"a": entry(offsets=[-1, 0])}), "sizes from 0 up in data_offsets"),
    (message({"a": entry(offsets=[1, 0])}, b"x"), "expected 1 bytes .* got -1"),
    (message({"a": entry(offsets=[0, 1, 1])}, b"x"), "two data_offsets, got 3"),
    (message({"a": entry("F32", [2], [0, 2])}, b"xy"), r"expected 8 bytes for F32 \[2\], got 2"),
    (message({"a": entry(), "b": entry(offsets=[2, 3])}, b"xyz"), "start at byte 1, got 2"),
    (message({"a": entry(), "b": entry()}, b"x"), "start at byte 1, got 0"),
    (message({"a": entry("U8", [0], [9, 9])}), "start at byte 0, got 9"),
    (ours({"a": {"new": "layout"}}, version=2), "version 2.*upgrade"),
    (ours(version=0), "version of 1 or more, got 0"),
    (ours(version=True), "version of 1 or more, got bool"),
    (ours(value={"tensor": "a"}), "the header lacks it"),
    (ours({"a": entry()}, b"x", value=[{"tensor": "a"}] * 2), 'tensor "a" more than once'),
    (ours({"a": entry()}, b"x", value=None), "no place in the value"),
    (ours({"a": entry(shape=[])}, b"x", value={"bytes": "a"}), "U8 with one axis, got Byte"),
    (holding_text(b"\xc0\x80"), "not UTF-8"),
    (holding_text(b"\xf4\x90\x80\x80"), "not UTF-8"),
    (holding_text(b"\xe2\x82"), "not UTF-8"),
    (with_tree("[" * 65 + "]" * 65), "value is nested past the limit of 64"),
    (with_tree("9" * 4301), "at most 4300 digits"),
    *((with_tree(text), "not valid JSON") for text in ("01", "1.", "-", "1e", "[1,]", '"\t"')),
    (with_tree("{}"), "expected 1 key in an object, got 0"),
    (with_tree('{"int":"0x"}'), 'an int in hexadecimal, got "0x"'),
    (with_tree('{"int":" 1_0"}'), 'an int in hexadecimal, got " 1_0"'),
    (with_tree('{"dict":[[1]]}'), r"expected \[key, value\]"),
    (with_keys("1", "true"), "more than once"),
    (with_keys("0", "-0.0"), "more than once"),
    (with_keys("255", '{"int":"0x00FF"}'), "key 255 more than once"),
    (with_keys(2**70, 2.0**70), "more than once"),
    (with_keys("1e999", '{"float":"7ff0000000000000"}'), "more than once"),
]


@pytest.mark.parametrize(("data", "cause"), BROKEN, ids=[cause for _, cause in BROKEN])
def test_names_the_fault(cpp, data, cause):
    with pytest.raises(DecodeError):
        decode(data)
    with pytest.raises(Thrown, match=f"^DecodeError: .*{cause}"):
        cpp("echo", data)


def test_refuses_all_that_pythons_own_tests_refuse(cpp):
    cases = [data for data, _ in python_cases.BROKEN + python_cases.LOOKALIKES]
    assert not any(assert_agrees(cpp, data) for data in cases if isinstance(data, bytes))


UNUSUAL = {
    "no tensors": message(b" {\r\n}\t"),
    "null metadata": message({"__metadata__": None, "a": entry()}, b"x"),
    "no value": ours({"a": entry()}, b"x"),
    "unknown fields": ours({"a": {**entry(), "new": {}}}, b"x", value={"tensor": "a"}, later=[1]),
    "ranges out of order": message({"b": entry(offsets=[1, 2]), "a": entry()}, b"xy"),
    "bool bytes over 1": message({"a": entry("BOOL", [4], [0, 4])}, b"\0\1\2\xff"),
    "a length that starts like JSON": message(b"{}".ljust(ord("{"))),
    "the longest header": message(b"{}".ljust(2**24)),
    "escapes": with_tree(r'"\/\b\f\n\r\t\u00E9\u20ac\ud83d\ude00\ud800\u0041\udc00"'),
    "an escaped name": message({"\ud800é": entry()}, b"x"),
    "numbers": with_tree(f"[-0,1E2,1e-999,-1e999,{2**63},{-(2**63)},{-(7**500)}]"),
    "hexadecimal": ours(value=[{"int": text} for text in ("1F", "+0X0", "-0x" + "0" * 30 + "1")]),
    "keys that nearly collide": with_keys(2**53 + 1, 2.0**53, '"1"', 1, '"None"', "null"),
    "two NaN keys": with_keys(*['{"float":"7ff8000000000000"}'] * 2),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_reads_what_other_writers_may_write(cpp, name):
    assert assert_agrees(cpp, UNUSUAL[name])


@pytest.mark.parametrize("padding", range(8))
def test_misaligned_tensors_are_moved(cpp, padding):
    header = {"a": entry(), "b": entry("F64", [2], [1, 17]), "c": entry("I16", [], [17, 19])}
    assert assert_agrees(cpp, message(json.dumps(header).encode() + b" " * padding, b"0" * 19))


def test_an_error_reply_throws_its_text_and_code(cpp):
    error = InvalidInput('café "x"\n')
    error.request_id = "5f0c"
    for command in ("echo", "named"):
        with pytest.raises(Thrown) as caught:
            cpp(command, write_failure(error, 1000))
        assert str(caught.value) == 'ServerError: InvalidInput|5f0c|café "x"\n'
    with pytest.raises(Thrown, match=r"^ServerError: InferenceError\|\|no code$"):
        cpp("echo", b'{"error": "no code"}')


def test_a_senders_text_is_quoted_short_and_printable(cpp):
    with pytest.raises(Thrown) as caught:
        cpp("echo", message({"\x1b[2J\n\u2028" + "x" * 10_000: 1}))
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 300


WHOLE = [
    encode(X),
    encode({"a": X.bool(), "b": (torch.tensor(7), torch.empty(0, 3)), "c": X.half()}),
    encode({1: [None, True, -3, 10.25, 2**64, float("inf")], 0: ("é\n", "\ud800", b"xy")}),
    message({"a": entry(), "b": entry("I32", [1, 2], [1, 9])}, b"123456789"),
]
PIECES = [
    *(bytes([byte]) for byte in b'0123456789-+.,:"[]{}\\eEu \0\x80\xc3\xff'),
    *(b"%d" % number for number in (2**31, 2**32, 2**62, 2**63 - 1, 2**63, 2**64)),
    *(b"null", b"true", b"[]", b"{}", b",0", b"\\ud800", b"BOOL", b"F64"),
]


def test_every_truncation_is_refused(cpp):
    whole = WHOLE[1]
    assert not any(assert_agrees(cpp, whole[:size]) for size in range(len(whole)))


def mutated(whole, chance):
    if chance.random() < 0.3:
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        return bytes(damaged)
    # These keep the length field true, so that the damage reaches the later checks.
    end = 8 + int.from_bytes(whole[:8], "little")
    header = bytearray(whole[8:end].rstrip())
    for _ in range(chance.choice([1, 1, 2, 3])):
        digits = [place for place, byte in enumerate(header) if byte in b"0123456789"]
        place = chance.choice(digits if chance.random() < 0.5 else range(len(header)))
        header[place : place + chance.choice([0, 1, 1, 2])] = chance.choice([b"", *PIECES])
    return message(bytes(header), whole[end:])


def test_mutations_get_pythons_verdict(cpp):
    chance = random.Random(0)
    was_read = Counter()
    for _ in range(MUTATIONS):
        was_read[assert_agrees(cpp, mutated(chance.choice(WHOLE), chance))] += 1
    assert was_read[False] > MUTATIONS / 2
    assert was_read[True] > MUTATIONS / 50


@given(json_values, st.sampled_from(["dtype", "shape", "data_offsets"]))
def test_any_json_in_any_place_gets_pythons_verdict(cpp, part, field):
    assert_agrees(cpp, ours({"a": entry()}, b"x", value=[part, {"tensor": "a"}]))
    assert_agrees(cpp, message({"a": {**entry(), field: part}}, b"x"))
    assert_agrees(cpp, message({"__metadata__": part}))
