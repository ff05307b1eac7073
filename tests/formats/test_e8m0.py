"""float8_e8m0fnu, in which MX checkpoints keep their scales. It has only powers of two."""

import json

import ml_dtypes
import pytest
import torch
from click.testing import CliRunner

import tensorferry
from tensorferry.cli.inspect import inspect
from tensorferry.interop.casts import cast_numbers
from tensorferry.wire.dtypes import to_torch

E8M0 = torch.float8_e8m0fnu
HEADER = json.dumps({"scale": {"dtype": "F8_E8M0", "shape": [3], "data_offsets": [0, 3]}}).encode()
FILE = len(HEADER).to_bytes(8, "little") + HEADER + bytes([126, 127, 130])


def test_a_safetensors_file_is_read_and_written(tmp_path):
    scale = tensorferry.decode(FILE)["scale"]
    assert (scale.dtype, scale.float().tolist()) == (E8M0, [0.5, 1, 8])
    assert b'"F8_E8M0"' in tensorferry.encode(scale)
    array = tensorferry.decode(tensorferry.encode(scale), arrays="numpy")
    assert (array.dtype, array.astype(float).tolist()) == (ml_dtypes.float8_e8m0fnu, [0.5, 1, 8])
    (tmp_path / "a.safetensors").write_bytes(FILE)
    result = CliRunner().invoke(inspect, [str(tmp_path / "a.safetensors")])
    assert (result.exit_code, "float8_e8m0fnu" in result.output) == (0, True)


def test_a_number_goes_to_the_nearest_power_of_two():
    cast = cast_numbers([1.4, 1.6, 2.0**-127, 2.0**127], E8M0, str)
    assert cast.double().tolist() == [1, 2, 2.0**-127, 2.0**127]


@pytest.mark.parametrize("number", [0.0, -1.0, 1e-60, 1e39, float("inf"), -float("inf")])
def test_a_number_that_it_cannot_hold_is_refused(number):
    with pytest.raises(tensorferry.InvalidInput, match=r"from 5\.877"):
        cast_numbers([number], E8M0, str)


def test_an_older_torch_says_that_it_lacks_the_dtype(monkeypatch):
    monkeypatch.delattr(torch, "float8_e8m0fnu")
    to_torch.cache_clear()
    with pytest.raises(tensorferry.DecodeError, match="has no float8_e8m0fnu"):
        tensorferry.decode(FILE)
