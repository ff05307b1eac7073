"""The format as others see it: stock safetensors, and the files that pin version 1."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorferry import decode, encode
from tests.values import ALL_DTYPES, assert_same, tensors, values

GOLDEN_FILES = Path(__file__).parents[1] / "data" / "format-1"
GOLDEN = {
    "bare": torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]),
    "dtypes": {
        str(dtype).removeprefix("torch."): torch.tensor([0, 1, 2]).to(dtype) for dtype in ALL_DTYPES
    },
    "edges": {"scalar": torch.tensor(7), "empty": torch.empty(0, 3)},
    "nested": {
        "logits": torch.tensor([0.5], dtype=torch.float16),
        "states": (torch.tensor([1]), [torch.tensor([2])]),
        "states.0": torch.tensor([3]),
        "__metadata__": b"\0\xff",
        7: [None, True, -3, 2**64, 0.1, float("-inf"), "é", "long " * 300],
    },
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_files_pin_version_1(name):
    data = (GOLDEN_FILES / f"{name}.safetensors").read_bytes()
    assert_same(decode(data), GOLDEN[name])
    assert encode(GOLDEN[name]) == data


flat_dicts = st.dictionaries(st.text(min_size=1, max_size=5), tensors(), max_size=5)


def by_name(tensors):
    return dict(sorted(tensors.items()))


@given(flat_dicts)
def test_stock_safetensors_reads_ours(value):
    assert_same(by_name(safetensors.torch.load(encode(value))), by_name(value))


@given(flat_dicts, st.sampled_from([None, {"format": "pt"}]))
def test_we_read_stock_safetensors(value, metadata):
    dense = {name: torch.empty(t.shape, dtype=t.dtype).copy_(t) for name, t in value.items()}
    assert_same(by_name(decode(safetensors.torch.save(dense, metadata))), by_name(value))


@given(values)
def test_every_message_is_valid_safetensors_with_aligned_data(value):
    data = encode(value)
    data_size = sum(len(entry["data"]) for _, entry in safetensors.deserialize(data))
    assert (len(data) - data_size) % 64 == 0


def test_tensors_are_named_by_their_paths():
    x = torch.ones(1)
    assert list(safetensors.torch.load(encode(x))) == ["tensor"]
    names = safetensors.torch.load(encode({"logits": x, "hidden_states": (x, x)}))
    assert sorted(names) == ["hidden_states.0", "hidden_states.1", "logits"]


def test_widest_first_keeps_every_tensor_borrowable():
    buffer = bytearray(encode([torch.ones(3, dtype=dtype) for dtype in ALL_DTYPES]))
    start = torch.frombuffer(buffer, dtype=torch.uint8).data_ptr()
    assert all(start < t.data_ptr() < start + len(buffer) for t in decode(buffer, copy=False))
