import gzip
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorferry
from tensorferry import DecodeError
from tests.formats.samples import archive, sample, saved, written_by
from tests.values import ALL_DTYPES, noise

X = torch.tensor([[1.5, math.nan, -2], [math.inf, 0, 1], [1, 1, 1]])


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.parametrize(
    ("title", "data"),
    {
        "tensorferry message": tensorferry.encode({"x": X}),
        "safetensors": safetensors.torch.save({"x": X}),
        "NumPy .npz": written_by(np.savez, x=X),
        "torch.save": saved({"x": X}),
        "list text": gzip.compress(str({"x": X.tolist()}).encode()),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_tensor_in_each_format(run, title, data):
    text = run("inspect", data)
    assert text.startswith(f"file0: {title}, ")
    assert "x  float32 [3, 3]  -2 to 1.5, 1 NaN, 1 infinite  [1.5, nan, -2, inf, 0, 1, ...]" in text
    facts = strict(run("inspect", data, "--json"))
    assert (facts["format"], facts["bytes"]) == (title, len(data))
    assert facts["records"][0]["values"] == [
        {"name": "x", "dtype": "float32", "shape": [3, 3], "min": -2, "max": 1.5, "nans": 1}
        | {"infinities": 1, "first": [1.5, "nan", -2, "inf", 0, 1]}
    ]


def test_every_dtype_and_odd_value(run):
    value = {str(dtype): [noise(dtype, 50), noise(dtype), noise(dtype, 0)] for dtype in ALL_DTYPES}
    value |= {"top": np.array([2**64 - 1], np.uint64), 2**20000: [2**20000, {}, (), None, math.nan]}
    rows = strict(run("inspect", tensorferry.encode(value), "--json"))["records"][0]["values"]
    assert len(rows) == len(run("inspect", "file0").splitlines()) - 2 == 3 * len(ALL_DTYPES) + 6
    assert rows[-6]["max"] == 2**64 - 1


def test_classification_strings_are_explained(run):
    text = run("inspect", sample("triton_response/class_count.bin"))
    assert "Triton response" in text
    assert "json size 231" in text
    assert "asked for them with class_count=10" in text
    assert 'class_count=10 on "NMS"' in run("inspect", sample("triton_request/class_count.bin"))
    assert "class_count" not in run("inspect", sample("triton_response/bytes.bin"))


def test_a_warmup_file(run):
    assert run("inspect", sample("warmup/jpeg/tf_serving_warmup_requests")).splitlines() == [
        "file0: TF Serving warmup file, 2,442 bytes",
        'records 1 to 3: model "resnet", signature "serving_default", kind "predict"',
        '  image_bytes  bytes [1]  ["<JPEG image, 735 bytes>"]',
    ]


def test_an_error_reply(run):
    assert "error reply: no such model" in run("inspect", b'{"error": "no such model"}')


def test_an_archive(run):
    data = archive("batchSize: 4\n2020-01-01: .nan", **{"example-1.safetensors": b""})
    assert "batch size 4\npacked examples: example-1\n" in run("inspect", data)
    assert strict(run("inspect", data, "--json"))["config"] == {"batchSize": 4, "2020-01-01": "nan"}
    with pytest.raises(DecodeError, match="damaged signature"):
        run("inspect", archive(**{"tensorferry-signature.json": "{}"}))


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_text_from_a_file_stays_text(run, options):
    code = "\x1b]0;title\x07\r\x9b\u202e"
    for data in (
        tensorferry.encode({code: code, "raw": code.encode(), "\ud800": 1}),
        safetensors.torch.save({"x": X}, {code: code}),
        json.dumps({"error": code}).encode(),
    ):
        text = run("inspect", data, *options)
        assert "title" in text
        assert text.replace("\n", "").isprintable()


def test_a_pipe(run):
    reader, writer = os.pipe()
    os.write(writer, written_by(np.save, X))
    os.close(writer)
    assert "float32 [3, 3]" in run("inspect", f"/dev/fd/{reader}")
    os.close(reader)


def test_help_does_not_import_torch():
    script = """
import sys
from tensorferry.cli import main
from tensorferry.cli.convert import convert
for command in (main, main.commands["inspect"], main.commands["predict"], convert):
    command(["--help"], standalone_mode=False)
assert not {"torch", "numpy"} & set(sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).count("Usage:") == 4
