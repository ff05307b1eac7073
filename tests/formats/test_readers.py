import collections
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorferry
from tensorferry import DecodeError
from tensorferry.files.detect import format_of
from tests.formats.samples import EXPECTED, Tripwire, sample, saved, value_in, written_by, zipped
from tests.values import ALL_DTYPES, assert_same, noise

X = torch.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_format_is_told_by_content(name):
    folder = name.partition("/")[0].replace("_", "-")
    assert format_of(sample(name)) == folder.replace("serialize-tensor", "tensorproto")


def test_a_message_is_one_whatever_its_length_spells():
    for length in (ord("{"), ord("["), 0x120108, 0x088B1F, 0xFFD8FF, 0x334449):
        assert value_in(length.to_bytes(8, "little") + b"{}".ljust(length)) == {}
    assert_same(value_in(safetensors.torch.save({"x": X})), {"x": X})


@pytest.mark.parametrize("code", ["?", "i1", ">u2", "<u8", ">f2", "f4", ">f8", ">c8", "c16"])
def test_npy_in_every_order(code):
    array = np.arange(24).reshape(2, 3, 4).astype(code)
    for variant in (array, np.asfortranarray(array), array[0, 0, 1, ...], array[:, :0]):
        expected = torch.from_numpy(variant.astype(variant.dtype.newbyteorder("=")))
        for version in ((1, 0), (2, 0), (3, 0)):
            assert_same(value_in(written_by(np.lib.format.write_array, variant, version)), expected)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_with_strings(save):
    words = np.asfortranarray([["é", ""], ["ab", "c"]], ">U2")
    value = value_in(written_by(save, x=X, words=words, raw=np.array(b"\xff")))
    assert_same(value, {"x": X, "words": [["é", ""], ["ab", "c"]], "raw": b"\xff"})


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("as_zip", [True, False])
def test_torch_save_of_any_plain_value(as_zip, protocol):
    value = {str(dtype): noise(dtype, 3, 4)[1:, ::2].T for dtype in [*ALL_DTYPES, torch.complex128]}
    number = torch.tensor([1 + 2j])
    value |= {"views": (X, X[1], X[0, 1], X[:0], X[:1].expand(4, 3)), 7: [None, 1.5, 2**70, "é"]}
    value |= {"conj": number.conj(), "neg": number.clone().conj().imag, "bytes": [b"\xff", b""]}
    data = saved(value, as_zip, pickle_protocol=protocol)
    assert_same(value_in(data), value)


def test_torch_save_of_a_state_dict_and_parameters():
    module = torch.nn.BatchNorm1d(2)
    tagged = X.clone()
    tagged.note = collections.Counter(a=1), collections.deque([1]), Path("an attribute")
    assert_same(value_in(saved(module.state_dict())), dict(module.state_dict()))
    assert_same(value_in(saved([module.weight, tagged, X.shape])), [torch.ones(2), X, (2, 3)])


def test_nothing_is_unpickled_or_evaluated(tmp_path):
    wire = Tripwire(tmp_path / "tripped")
    call = f"[open({str(wire.path)!r}, 'w')]".encode()
    for data, cause in [
        (saved({"x": wire}), "a pickle of .* never run"),
        (saved(wire, zipped=False), "a pickle of .* never run"),
        (pickle.dumps(wire), "a pickle"),
        (written_by(np.save, np.array([wire])), "Object arrays cannot be loaded"),
        (
            written_by(np.savez, x=np.array([wire])),
            'member "x.npy".*Object arrays cannot be loaded',
        ),
        (b"\x93NUMPY\x01\0" + len(call).to_bytes(2, "little") + call, "expected a whole .npy"),
        (call, "valid JSON"),
    ]:
        with pytest.raises(DecodeError, match=cause):
            value_in(data)
    assert not wire.path.exists()


@pytest.mark.parametrize("write", [str, json.dumps, lambda value: json.dumps(value, indent=2)])
def test_list_text_as_json_or_as_python_prints_it(write):
    value = {"x": X, "d": torch.tensor([0.1], dtype=torch.float64), "n": torch.tensor([2**53 + 1])}
    value |= {"far": torch.tensor([-math.inf, math.nan]), "True": torch.tensor([[True], [False]])}
    plain = {"words": ["it's None", "inf"], "none": None, "empty": [[], []], "one": 1}
    text = write({name: tensor.tolist() for name, tensor in value.items()} | plain)
    assert_same(value_in(text.encode()), value | plain)


def test_list_text_that_no_tensor_holds_exactly_stays_lists():
    assert_same(value_in(b"[[1], [2, 3]]"), [torch.tensor([1]), torch.tensor([2, 3])])
    for value in ([2**53 + 1, 0.5], [-1, 2**63], [True, 1], ['a\\"nan\\', "None"]):
        assert_same(value_in(json.dumps(value).encode()), value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "got an empty file"),
        (X.numpy().tobytes(), "24 bytes that start 00 00 .* bare bytes"),
        (str(X).encode(), "a printed tensor"),
        (b"some notes on the model", "seems to be text"),
        (zipped({"notes.txt": ""}), 'a zip file of "notes.txt"'),
        (zipped({"m/data.pkl": "", "m/code/a.py": ""}), "give it to tensorferry pack"),
        (saved(X)[:-30], "damaged zip file"),
        (saved(X, zipped=False)[:-1], "expected 24 bytes for a storage, got 23"),
        (saved(X.to_sparse()), "expected dense tensors"),
        (saved(collections.Counter()), "collections.Counter"),
        (written_by(np.save, X)[:-1], "expected 24 bytes got 23"),
        (written_by(np.save, X) * 2, "expected one array"),
        (saved({(1, 2): X}), "keys to be strings or numbers"),
        (saved(torch.nn.Linear(1, 1)), "torch.nn.modules.linear.Linear"),
        (written_by(np.save, np.zeros(1, "i4,i4")), "each field"),
        (tensorferry.encode(X)[:-1], "cut short"),
        (b'{"a": 1, "a": 2}', "more than once"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_things_are_named(data, cause):
    with pytest.raises(DecodeError, match=cause):
        value_in(data)
