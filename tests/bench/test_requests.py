"""Requests that are made up, and files that are read without torch."""

import numpy as np
import pytest
import torch

import tensorferry
from tensorferry import Signature, Spec
from tensorferry.bench import made_up
from tensorferry.files import requests as with_torch
from tensorferry.files import without_torch
from tensorferry.runner.checks import check
from tensorferry.wire.dtypes import DTYPES, to_torch
from tensorferry.wire.signature import signature_from_plain, signature_to_plain


def guesses(signature, *shapes):
    """As the worker would get them."""
    values = (value for value, _ in made_up.guesses(signature, shapes))
    return [tensorferry.decode(tensorferry.encode(value)) for value in values]


@pytest.mark.parametrize("arrays", ["torch", "numpy"])
def test_the_workers_check_accepts_every_guess(arrays):
    inputs = {dtype.name: Spec(to_torch(dtype), ("batch", 2, None)) for dtype in DTYPES}
    inputs |= {
        "scalar": Spec(torch.float32, ()),
        "ranged": Spec(torch.float32, ("batch", "short", "long")),
        "nested": Spec(dict, parts={"pair": Spec(tuple, parts={"0": Spec(int), "1": Spec(str)})}),
        "texts": Spec(list),
        "ids": Spec(torch.int64, ("batch",), values=(2.5, 9)),
        "level": Spec(torch.bfloat16, ("batch",), values=(None, -1)),
        "steps": Spec(int, values=(4, None)),
        "mode": Spec(str, frozen=("fast",)),
    }
    signature = Signature(inputs, ranges={"batch": (2, 8), "short": (1, 5), "long": (100, None)})
    found = guesses(signature_from_plain(signature_to_plain(signature), arrays))
    assert [check(signature, value) for value in found] == [None, None]
    assert found[0]["ranged"].shape == (2, 5, 100)


def test_ids_fit_any_table_and_masks_keep_everything():
    tokens = Spec(torch.int64, ("batch", "length"))
    signature = Signature(dict.fromkeys(["input_ids", "attention_mask", "lengths"], tokens))
    first, second = guesses(signature, ("input_ids", (2, 3)))
    assert first["input_ids"].tolist() == [[0] * 3] * 2
    assert first["attention_mask"].tolist() == first["lengths"].tolist() == [[1] * 3] * 2
    assert second["input_ids"].tolist() == [[1] * 3] * 2


def test_optional_tensors_are_sent_first_and_then_left_out():
    inputs = {"x": Spec(torch.float32, (2,)), "y": Spec(torch.float32, (2,), optional=True)}
    found = guesses(Signature(inputs | {"untyped": Spec(optional=True)}))
    assert [list(value) for value in found] == [["x", "y"], ["x"]]


def test_only_a_guessed_size_gets_a_note():
    signature = Signature({"image": Spec(torch.uint8, ("batch", 3, None, None))})
    [(value, [note])] = made_up.guesses(signature, [])
    assert value["image"].shape == (1, 3, 224, 224)
    assert '"image" are a guess' in note
    [(value, notes)] = made_up.guesses(signature, [("", (2, 3, 8, 8))])
    assert (value["image"].shape, notes) == ((2, 3, 8, 8), [])


@pytest.mark.parametrize(
    ("inputs", "shapes", "said"),
    [
        ({"image": Spec(bytes)}, [], '"image" takes bytes'),
        ({"boxes": Spec(list)}, [], '"boxes" takes a list'),
        ({"x": Spec()}, [], 'no shape for "x"; .* give --shape'),
        ({"x": Spec(optional=True)}, [], "describes no input"),
        ({"ids": Spec()}, [("idz", (1,))], 'did you mean "ids"'),
        ({"x": Spec(), "y": Spec()}, [("", (1,))], "got only sizes"),
        ({"x": Spec(torch.float32, (1, 2))}, [("x", (1,))], "expected 2 sizes"),
        ({"x": Spec()}, [("x", (10**6, 10**6))], "would have over"),
    ],
)
def test_what_cannot_be_made_up(inputs, shapes, said):
    with pytest.raises(tensorferry.Error, match=said):
        guesses(Signature(inputs), *shapes)


TENSORS = {"x": Spec(torch.float32, (2,)), "y": Spec(torch.float32, (2,))}
ARRAY = np.array([1, 2], np.float32)


@pytest.mark.parametrize(
    ("inputs", "write"),
    [
        (TENSORS, lambda file: np.save(file, ARRAY)),
        (TENSORS, lambda file: np.savez(file, ARRAY, -ARRAY)),
        (TENSORS, lambda file: np.savez(file, y=ARRAY, x=-ARRAY)),
        (TENSORS, lambda file: file.write(tensorferry.encode({"y": ARRAY, "x": -ARRAY}))),
        ({"image": Spec(bytes)}, lambda file: file.write(b"\xff\xd8\xff\xe0 a JPEG\n")),
        ({"prompt": Spec(str)}, lambda file: file.write("Καλημέρα\n".encode())),
        ({"prompt": Spec(str), "n": Spec(int)}, lambda file: file.write(b'{"prompt":"a","n":2}')),
        ({"texts": Spec(list)}, lambda file: file.write(b'["one", "two"]')),
    ],
)
def test_a_file_gives_the_same_request_without_torch(tmp_path, inputs, write):
    with (tmp_path / "file").open("wb") as file:
        write(file)
    ours, predicts = (
        m.read_requests(tmp_path / "file", inputs) for m in (without_torch, with_torch)
    )
    assert tensorferry.encode(ours[0]) == tensorferry.encode(predicts[0])


def test_numbers_in_text_need_torch(tmp_path):
    (tmp_path / "x.json").write_text('{"x": [1, 2]}')
    with pytest.raises(tensorferry.Error, match=r"x\.json: .* only from \.npy"):
        without_torch.read_requests(tmp_path / "x.json", TENSORS)
