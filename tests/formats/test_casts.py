"""Every reader gives a number the same value, or the same refusal."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tensorferry import EncodeError, InvalidInput, Signature, Spec, decode, encode
from tensorferry.files.binary.numpy_files import read_npy
from tensorferry.files.requests import read_requests
from tensorferry.files.text.list_text import write_list_text
from tensorferry.interop.casts import cast_numbers, cast_tensors
from tensorferry.interop.plain.bodies import read_file, read_form
from tensorferry.interop.plain.instances import read_instances
from tensorferry.interop.plain.values import Caster, Inputs
from tensorferry.interop.triton.bodies import request_from_json
from tensorferry.interop.triton.tensors import datatype_of
from tensorferry.wire.dtypes import dtype_name
from tensorferry.worker.bodies.tables import read_table
from tests.values import ALL_DTYPES, assert_same

READERS = [
    "json",
    "form",
    "instances",
    "triton",
    "csv body",
    "json file",
    "csv file",
    "predict --dtype",
    "convert json",
    "convert csv",
    "convert tensor",
]


@pytest.fixture(params=READERS)
def read(request, run):
    """Reads one number, as JSON spells it, for a dtype."""

    def from_file(text, spec, dtype=None):
        Path("file").write_text(text)
        return read_requests(Path("file"), {"x": spec}, dtype).values[0]

    def read(text, dtype):
        number = json.loads(text)
        name = dtype_name(dtype)
        spec = Spec(dtype, ("batch", 1))
        inputs = Inputs(Signature({"x": spec}), {}, read_table, read_npy)
        entry = {"name": "x", "shape": [1], "datatype": datatype_of(dtype), "data": [number]}

        def converted(data):
            run("convert", data, "out.safetensors", "--dtype", name)
            return decode(Path("out.safetensors").read_bytes())

        readers = {
            "json": lambda: Caster(inputs).request([[number]]),
            "form": lambda: read_form({"x": [f"[[{text}]]".encode()]}, inputs)["x"],
            "instances": lambda: read_instances([[number]], inputs)[0].value,
            "triton": lambda: request_from_json({"inputs": [entry]}).inputs["x"],
            "csv body": lambda: read_file(f"{text}\n{text}".encode(), "text/csv", inputs)[0],
            "json file": lambda: from_file(f"[{text}]", spec),
            "csv file": lambda: from_file(text, spec),
            "predict --dtype": lambda: cast_tensors(from_file(f"[{text}]", Spec(), name), dtype),
            "convert json": lambda: converted(f"[{text}]".encode()),
            "convert csv": lambda: converted(text.encode()),
            "convert tensor": lambda: converted(encode(np.array([number]))),
        }
        tensor = readers[request.param]()
        assert tensor.dtype is dtype
        return tensor.item()

    return read


def test_what_keeps_its_value_or_is_a_decimal(read):
    for text, dtype, value in [
        ("16777216", torch.float32, 16777216),
        ("16777217.0", torch.float32, 16777216),
        ("16777217.0", torch.int32, 16777217),
        ("0.1", torch.float64, 0.1),
        ("1e-50", torch.float32, 0),
        ("2049.0000001", torch.float16, 2050),
        ("65519.9", torch.float16, 65504),
        ("-Infinity", torch.bfloat16, -math.inf),
        ("9007199254740993", torch.int64, 2**53 + 1),
        ("-9223372036854775808", torch.int64, -(2**63)),
        ("18446744073709551615", torch.uint64, 2**64 - 1),
        ("1152921504606846976", torch.float32, 2**60),
    ]:
        assert read(text, dtype) == value


def test_what_would_change(read):
    for text, dtype, cause in [
        ("16777217", torch.float32, r"would become 16777216 as float32; .*write 16777217\.0"),
        ("20241231", torch.float32, "would become 20241232"),
        ("-2049", torch.float16, "would become -2048"),
        ("257", torch.bfloat16, "would become 256"),
        ("65505", torch.float16, "would become 65504"),
        ("9007199254740993", torch.float64, "would become 9007199254740992"),
        ("9223372036854775807", torch.float32, "would become 9223372036854775808"),
        ("65520.0", torch.float16, "from -65504 to 65504"),
        ("-1e39", torch.float32, "expected a number from"),
        ("1.5", torch.int32, "expected a whole number"),
        ("NaN", torch.int32, "expected a whole number"),
        ("256", torch.uint8, "from 0 to 255"),
        ("-1", torch.uint64, "from 0 to"),
        ("9223372036854775808", torch.int64, "expected a whole number"),
        ("-9007199254740993.0", torch.int64, "may have been rounded"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            read(text, dtype)


@pytest.mark.parametrize(
    "dtype", [d for d in ALL_DTYPES if d.is_floating_point and d.itemsize < 4], ids=str
)
def test_a_decimal_goes_to_the_nearest_of_all_values(dtype):
    bits = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    values = bits.view(dtype).double()
    values = values[values.isfinite()].unique().numpy()
    lower, upper = values[:-1], values[1:]
    middles = (lower + upper) / 2
    for toward, nearest in [(-math.inf, lower), (math.inf, upper)]:
        cast = cast_numbers(np.nextafter(middles, toward).tolist(), dtype, str)
        assert cast.double().tolist() == nearest.tolist()
    assert_same(cast_numbers(middles.tolist(), dtype, str), torch.tensor(middles).to(dtype))


def test_a_large_tensor_is_cast_whole_and_names_the_place():
    tensor = (torch.arange(3 * 2**19) % 2048).view(2**19, 3).T
    assert_same(cast_tensors(tensor, torch.float16), tensor.half().contiguous())
    tensor[2, 7] = 2049
    with pytest.raises(InvalidInput, match=r"at \[2\]\[7\]: the integer 2049"):
        cast_tensors(tensor, torch.float16)


def test_float64_keeps_every_decimal():
    numbers = [5e-324, -0.0, sys.float_info.min, sys.float_info.max, 1 / 3]
    assert_same(cast_numbers(numbers, torch.float64, str), torch.tensor(numbers, dtype=float))


@pytest.mark.parametrize("text", ["[1700000001, 0.5]", "1700000001,0.5", f"[{2**53 + 1}, 0.5]"])
def test_an_integer_among_untyped_decimals_is_not_rounded(run, text):
    Path("file").write_text(text)
    with pytest.raises(InvalidInput, match="to allow rounding"):
        read_requests(Path("file"), {})
    with pytest.raises(InvalidInput, match="to allow rounding"):
        run("convert", "file", "out.pt", "--dtype", "complex64")


def test_json_is_read_alike_from_a_file_and_over_http(tmp_path):
    specs = {"x": Spec(torch.float32), "on": Spec(torch.bool), "n": Spec(int), "f": Spec(float)}
    sent = {"x": [True, "NaN", "16777217.0", "2"], "on": [0, True], "n": 2.0, "f": 3}
    x = torch.tensor([1, math.nan, 16777216, 2])
    expected = {"x": x, "on": torch.tensor([False, True]), "n": 2, "f": 3.0}
    assert_same(Caster(Inputs(Signature(specs), {}, read_table, read_npy)).request(sent), expected)
    (tmp_path / "file").write_text(json.dumps(sent))
    assert_same(read_requests(tmp_path / "file", specs).values, [expected])


def test_a_saved_answer_loses_no_key():
    with pytest.raises(EncodeError, match="keys would be the same"):
        write_list_text([{1: "a", "1": "b"}])
