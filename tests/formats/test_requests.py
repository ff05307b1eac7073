"""A file as a request, given what the model takes."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorferry
from tensorferry import Error, InvalidInput, Spec, decode
from tensorferry.archive.sources import _encoded_examples
from tensorferry.files.requests import read_input, read_requests
from tensorferry.interop.casts import cast_numbers
from tensorferry.runner.settings import Settings
from tests.formats.samples import archive, saved, written_by
from tests.paths import ROOT
from tests.values import ALL_DTYPES, assert_same

JPEG = b"\xff\xd8\xff\xe0\0\x10"


@pytest.fixture
def read(tmp_path):
    def read(data, named=False, **inputs):
        path = tmp_path / "file"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        found = read_input(path, "x", inputs["x"]) if named else read_requests(path, inputs)
        [value] = found.values
        return value

    return read


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_to_its_limits(read, dtype):
    assert_same(read("[0, 1.0, true]", x=Spec(dtype)), torch.tensor([0, 1, 1]).to(dtype))
    if dtype is not torch.bool:
        limits = (torch.finfo if dtype.is_floating_point or dtype.is_complex else torch.iinfo)(
            dtype
        )
        ends = [limits.min, limits.max]
        assert cast_numbers(ends, dtype, str).tolist() == ends
        with pytest.raises(InvalidInput, match=r"expected a|would become"):
            cast_numbers([int(limits.max) + 1], dtype, str)


def test_decimals_are_rounded(read):
    numbers = [0.1, 1e-50, 16777217.0, 3.4028235e38, -math.inf, math.nan]
    assert_same(read(str(numbers), x=Spec(torch.float32)), torch.tensor(numbers))


@pytest.mark.parametrize(
    ("number", "dtype", "message"),
    [
        ("1.5", torch.uint8, "a whole number from 0 to 255 as uint8, got 1.5"),
        ("300", torch.uint8, "got 300"),
        ("-1", torch.uint64, "got -1"),
        ("NaN", torch.int32, "got nan"),
        ("2", torch.bool, "from 0 to 1"),
        ("9007199254740993.0", torch.int64, "write out its digits"),
        ("1e40", torch.float32, r"got 1e\+40"),
        ("16777217", torch.float32, "would become 16777216 as float32; write 16777217.0"),
        ("9007199254740993", torch.float64, "would become 9007199254740992"),
        ("65520.0", torch.float16, "to 65504"),
        ("500.0", torch.float8_e4m3fn, "to 448"),
        ("Infinity", torch.float8_e4m3fn, "to 448"),
    ],
)
def test_a_loss_is_refused_with_its_place(read, number, dtype, message):
    with pytest.raises(InvalidInput, match=rf'file: at "x"\[1\]\[0\]: .*{message}'):
        read(f'{{"x": [[1.0, 0], [{number}, 0]]}}', x=Spec(dtype))
    with pytest.raises(InvalidInput, match=f"file: line 3, column 1: .*{message}"):
        read(f"a,b\n1.0,0\n{number},0", x=Spec(dtype))


@pytest.mark.parametrize(
    ("text", "wanted", "shape"),
    [
        ("[1, 2, 3]", ("batch", 3), (1, 3)),
        ("[1, 2, 3]", ("batch", 1), (3, 1)),
        ("[1, 2, 3]", ("batch", "tokens"), (1, 3)),
        ("[[1, 2, 3]]", ("batch", 3), (1, 3)),
        ("[1, 2, 3]", ("batch", 4), (3,)),
        ("1,2,3", (3,), (3,)),
        ("1\n2\n3", ("batch",), (3,)),
        ("1\n2\n3", ("batch", 3), (1, 3)),
        ("1", (), ()),
        ("1,2,3\n4,5,6", ("batch", 1, 2, 3), (1, 1, 2, 3)),
        ("1,2,3\n4,5,6", ("steps", "batch", 3), (2, 1, 3)),
        ("1,2,3\n4,5,6", ("batch", 2), (2, 3)),
    ],
)
def test_only_axes_of_one_are_added(read, text, wanted, shape):
    expected = torch.arange(1.0, 1 + math.prod(shape)).view(shape)
    assert_same(read(text, x=Spec(torch.float32, wanted)), expected)


def test_nested_and_plain_inputs(read):
    pair = Spec(tuple, parts={"0": Spec(torch.int8), "1": Spec(list)})
    value = read('{"pair": [[1], [2]], "n": 3, "other": [0.1]}', pair=pair, n=Spec(int))
    expected = {"pair": (torch.ones(1, dtype=torch.int8), [2]), "n": 3}
    assert_same(value, expected | {"other": torch.tensor([0.1])})
    assert_same(read("32\n", named=True, x=Spec(int)), 32)


def test_a_binary_file_is_never_cast(read):
    spec = Spec(torch.float32, ("batch", 2))
    doubles = torch.ones(2).double()
    assert_same(read(written_by(np.save, doubles), x=spec), doubles)
    assert_same(read(written_by(np.savez, doubles), named=True, x=spec), doubles)
    packed = archive(**{"example-1.safetensors": tensorferry.encode(doubles)})
    assert_same(read(packed, x=spec), doubles)


def test_arrays_saved_without_names_go_by_position(read):
    a = torch.ones(2)
    b = torch.zeros(3)
    inputs = {"x": Spec(), "mask": Spec()}
    for known in ({}, inputs):  # pack does not know the names yet
        assert_same(read(written_by(np.savez, a), **known), a)
        assert_same(read(written_by(np.savez, a, b), **known), (a, b))
    assert_same(read(written_by(np.savez, a, mask=b), **inputs), {"x": a, "mask": b})
    assert_same(read(written_by(np.savez, a, x=b), **inputs), {"x": b, "arr_0": a})
    assert_same(read(written_by(np.savez, a), y=Spec(), arr_0=Spec()), {"arr_0": a})


def test_an_npz_of_many_arrays(read):
    arrays = {f"k{n}": np.array(n) for n in range(10_000)}
    assert [x.item() for x in read(written_by(np.savez, **arrays)).values()] == [*range(10_000)]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_a_state_dict_in_any_pickle_protocol(read, protocol, zipped):
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert_same(read(saved(state, zipped, pickle_protocol=protocol)), dict(state))


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (b"\xff\xfb\x90\x64", "an MP3 sound"),
        (b"\xff\xf3\x40\xc4", "an MP3 sound"),
        (b"\xff\xe3\x18\xc4", "an MP3 sound"),
        (b"ID3\x04", "an MP3 sound"),
        (b"II*\0\x08", "a TIFF image"),
        (b"BM\x3a", "a BMP image"),
    ],
)
def test_media_are_known_by_their_start(read, start, name):
    data = start + bytes(100)
    assert read(data) == data
    with pytest.raises(InvalidInput, match=f"got {name}"):
        read(data, x=Spec(torch.float32))


def test_a_checkpoint_from_python_2(read):
    data = (ROOT / "tests" / "data" / "python-2-checkpoint.pt").read_bytes()  # by torch 1.0.1
    state = {"weight": torch.tensor([[1.5, -2]]), "bias": torch.tensor([0.25])}
    assert_same(read(data), {"epoch": 3, "state": state})


def test_a_captured_request_of_a_triton_sequence(run):
    inputs = [{"name": "x", "shape": [2], "datatype": "INT64", "data": [1, 2]}]
    body = json.dumps({"parameters": {"sequence_id": 7, "sequence_start": True}, "inputs": inputs})
    assert "sequence id 7, sequence start true" in run("inspect", body.encode())
    assert "Not carried over: sequence_id" in run("convert", body.encode(), "x.npz")
    values, [note], _ = read_requests(Path("file0"), {})
    assert_same(values, [{"x": torch.tensor([1, 2])}])
    assert "part of a Triton sequence" in note


def test_a_captured_requests_custom_parameters_are_said_to_be_left_out(run):
    inputs = [{"name": "x", "shape": [1], "datatype": "INT64", "data": [1]}]
    body = json.dumps({"parameters": {"n": 3}, "inputs": inputs}).encode()
    assert "Not carried over: parameters" in run("convert", body, "x.npz")
    [note] = read_requests(Path("file0"), {}).notes
    assert 'parameters "n" are no inputs, and are left out' in note


def test_bytes_and_text_are_the_file_itself(read):
    for data in (JPEG, b"BM\0\1", b"1,2\r\n", b"[1]", b""):
        assert read(data, x=Spec(bytes)) == data
    assert read(tensorferry.encode(JPEG), x=Spec(bytes)) == JPEG
    for text in (
        "Ça va?\nOui.",
        "42",
        "[INST] hi",
        "{name} is {age}",
        '{"a": 1} or {"a": 2}',
        "ID3",
    ):
        assert read(f"{text}\n".replace("\n", "\r\n").encode("utf-16"), x=Spec(str)) == text
    assert read('{"x": "hi"}', x=Spec(str)) == {"x": "hi"}
    assert read("{'x': 'a } b'}", x=Spec(str)) == {"x": "a } b"}
    assert read('{"x": "hi"}', named=True, x=Spec(str)) == '{"x": "hi"}'


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        ("[[1, 2], [3]]", torch.int64, r"at \[1\]: expected a list of 2"),
        ("[1, null]", torch.int64, r"at \[1\]: expected a number, got null"),
        ('["1,5"]', torch.float32, 'expected a number, got "1,5"'),
        (JPEG, torch.uint8, "got a JPEG image; images are not decoded; .*/jpeg_handler.py"),
        (b"RIFF\0\0\0\0WEBP", torch.uint8, "images are not decoded"),
        (b"RIFF\0\0\0\0WAVE", torch.float32, "sounds are not decoded; .*/speech_handler.py"),
        ('{"x": "hi",}', str, "expected valid JSON"),
        ('{"x": "hi', str, "expected valid JSON"),
        (JPEG, str, "expected text, got a JPEG image"),
        ("一二".encode("utf-16-le"), str, "save it as UTF-8"),
        ("Привет".encode("utf-16-le"), str, "save it as UTF-8"),
        ("Привет".encode("cp1251"), str, "save the file as UTF-8"),
        ("café".encode("cp1252"), str, "save the file as UTF-8"),
    ],
)
def test_other_things_are_named(read, data, dtype, message):
    with pytest.raises(Error, match=message):
        read(data, x=Spec(dtype))


def test_packs_text_examples_take_the_declared_dtypes(tmp_path, capsys):
    (tmp_path / "x.csv").write_text("a,b\n1,2\n")
    settings = Settings(inputs={"x": Spec(torch.float16, ("batch", 2))})
    [message] = _encoded_examples([tmp_path / "x.csv"], settings)[0].values()
    assert_same(decode(message), torch.tensor([[1, 2]], dtype=torch.float16))
    assert "line 1 is taken as a title or header" in capsys.readouterr().err
