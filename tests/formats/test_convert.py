import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorferry
from tensorferry import Error, encode
from tensorferry.files.readers import read_file
from tensorferry.wire.structure import unwrapped
from tests.formats.samples import archive, good, read_value_file, sample
from tests.values import ALL_DTYPES, assert_same, noise

X = torch.tensor([[0.1, -0.0, 3], [4, 5, 6]])
NAMED = ["safetensors", "npz", "torch", "warmup", "triton-request", "triton-response", "json"]
FORMATS = [*NAMED, "npy", "tensorproto"]
SEVERAL = sample("warmup/several_records/tf_serving_warmup_requests")


def result(name="out"):
    return unwrapped(read_value_file(Path(name)))


@pytest.mark.parametrize("first", FORMATS)
def test_from_each_format_to_each(run, first):
    named = {"z": X, "a b/é": torch.tensor([2**53 + 1]), "file": torch.tensor([[True]])}
    for value, formats in [(X, FORMATS), (named, NAMED if first in NAMED else [])]:
        for second in formats:
            run("convert", encode(value), "between", "--to", first)
            run("convert", "between", "out", "--to", second)
            assert read_file(Path("out")).format == second
            assert_same(result(), value)


@pytest.mark.parametrize("to", [to for to in FORMATS if to != "json"])
def test_every_dtype_arrives_whole_or_is_refused(run, to):
    refused = set()
    for dtype, shape in itertools.product(ALL_DTYPES, [(2, 300), (), (0, 2)]):
        try:
            run("convert", encode(noise(dtype, *shape)), "out", "--to", to)
        except Error:
            refused.add(str(dtype).removeprefix("torch.").partition("_")[0])
        else:
            assert_same(result(), noise(dtype, *shape))
    lacking = {"np": {"bfloat16", "float8"}, "tr": {"complex64", "float8"}}.get(to[:2], set())
    assert refused == lacking


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 300), (), (0, 2)], ids=str)
def test_json_takes_just_what_reads_back_in_its_dtype_and_shape(run, dtype, shape):
    value = noise(dtype, *shape)
    if dtype in (torch.float32, torch.float64):
        value = value.nan_to_num()  # text has only one NaN
    # Text has no dtypes, a lone number is no tensor, and [] has no second axis.
    kept = (torch.bool, torch.int64, torch.uint64, torch.float32, torch.float64)
    if dtype in kept and shape == (2, 300):
        run("convert", encode(value), "out.json")
        assert_same(result("out.json"), value)
    else:
        with pytest.raises(tensorferry.EncodeError, match=r"would come back as|no complex numbers"):
            run("convert", encode(value), "out.json")
        assert not Path("out.json").exists()


@pytest.mark.parametrize("name", [n for n in good() if "several" not in n and "jpeg" not in n])
def test_the_real_tools_files_become_messages(run, name):
    run("convert", sample(name), "out.safetensors")
    assert_same(
        tensorferry.decode(Path("out.safetensors").read_bytes()), read_value_file(Path("file0"))
    )


def test_the_formats_own_tools_read_what_we_write(run):
    for name, load in {
        "x.npz": lambda name: torch.from_numpy(np.load(name)["x"]),
        "x.PT": lambda name: torch.load(name, weights_only=True)["x"],
        "x.safetensors": lambda name: safetensors.torch.load_file(name)["x"],
    }.items():
        run("convert", encode({"x": X}), name)
        assert_same(load(name), X)


@pytest.mark.parametrize(
    ("value", "words", "cause"),
    [
        ({"x": X}, "out.npy", 'no names, got "x"; take one with --pick'),
        ((X, X), "out.pb", r"tuple of 2, and would come back as float32 \[2, 2, 3\]"),
        ({"a": {"b": X}}, "out.npz", '"a": expected a tensor'),
        ({1: X}, "out.npz", "the key 1"),
        ({"n": 3}, "out.npz", r'"n" is int, and would come back as int64 \[\]'),
        ({"x": X, "none": None}, "out --to triton-response", "dict of 2"),
        ([b"a\0"], "out.npy", "drops the zeros at the end"),
        ({"x": [b"RIFF\x01\0\0\0"]}, "out.npz", "drops the zeros at the end"),
        (["a\0", b"b"], "out.npy", "drops the zeros at the end"),
        (["a"], "out.pb", "is str"),
        (X.bfloat16(), "out.npy", "NumPy has no bfloat16"),
        (X.half(), "out.json", "float16 .* would come back as float32"),
        (-torch.tensor([torch.nan]), "out.json", "other bits"),
        ({1: 2}, "out.json", 'the key 1 of the value would come back as "1"'),
        (b"\xff", "out.json", "cannot hold bytes"),
        (torch.tensor([1e5]), "out.npy --dtype float16", "to 65504 as float16, got 100000"),
        (torch.tensor([500.0]), "out.pt --dtype float8_e4m3fn", "to 448"),
        (torch.tensor([torch.inf]), "out.pt --dtype float8_e4m3fn", "to 448"),
        (torch.tensor([1.5]), "out.npy --dtype int32", "a whole number"),
        (torch.tensor([-1], dtype=torch.int8), "out.npy --dtype uint8", "from 0 to 255"),
        (torch.tensor([2**53 + 1]), "out.npy --dtype float64", "would become 9007199254740992"),
        (torch.tensor([1j]), "out.npy --dtype float32", "expected real numbers"),
        ({"logits": X}, "out.npy --pick logit", 'did you mean "logits"'),
        ({"a.0": X, "a": [X]}, "out.npy --pick a.0", "which names 2"),
        ({"x": X}, "out.npz --name y", "add --pick"),
        (X, "out.npy --record 2", "from 1 to 1"),
        (X, "out.bin", "name the format with --to"),
        (X, "out.mar", "tensorferry pack"),
    ],
)
def test_a_loss_is_refused_and_the_old_target_stays(run, value, words, cause):
    target = Path(words.split()[0])
    target.write_bytes(b"the old one")
    with pytest.raises(Error, match=cause):
        run("convert", encode(value), *words.split())
    assert target.read_bytes() == b"the old one"
    assert set(Path().iterdir()) == {Path("file0"), target}


def test_a_full_disk_leaves_the_old_target(run, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    Path("out.npy").write_bytes(b"the old one")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(Error, match=r"cannot write out\.npy: No space left"):
        run("convert", encode(X), "out.npy")
    assert Path("out.npy").read_bytes() == b"the old one"
    assert len(list(Path().iterdir())) == 2


def test_a_target_keeps_its_link_and_its_mode_and_may_be_the_source(run):
    Path("real").write_bytes(encode(X))
    Path("real").chmod(0o600)
    Path("link.npy").symlink_to("real")
    run("convert", "real", "link.npy")
    assert np.load("real").tolist() == X.tolist()
    assert Path("real").stat().st_mode & 0o777 == 0o600


def test_parts_names_and_exact_casts(run):
    value = {"states": [X.bfloat16(), X], "ids": torch.tensor([1])}
    run("convert", encode(value), "out.npz", "--pick=states.0", "--dtype=float32", "--name=h")
    assert_same(result("out.npz"), {"h": X.bfloat16().float()})
    run("convert", encode(value), "out.pt", "--dtype=float32")
    assert [result("out.pt")["states"][0].dtype, result("out.pt")["ids"].dtype] == [
        X.dtype,
        torch.int64,
    ]
    run("convert", b"[1, 2]", "out.npy", "--dtype=float32")
    assert_same(result("out.npy"), torch.tensor([1.0, 2.0]))


@pytest.mark.parametrize(
    "dtype", [d for d in ALL_DTYPES if d.is_floating_point or d.is_complex], ids=str
)
def test_a_cast_rounds_floats(run, dtype):
    doubles = torch.tensor([0.1, -1 / 3, 1.125, 200.7, 1e-60, 0], dtype=torch.float64)
    run("convert", encode(doubles), "out.safetensors", "--dtype", str(dtype).removeprefix("torch."))
    assert_same(result("out.safetensors"), doubles.to(dtype))


def test_a_cast_keeps_what_is_not_finite(run):
    doubles = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=torch.float64)
    run("convert", encode(doubles), "out.npy", "--dtype=float32")
    assert_same(result("out.npy"), doubles.float())


def test_a_warmup_file_from_files_an_image_and_an_archive(run):
    packed = archive(**{f"example-{n}.safetensors": encode(X * n) for n in (1, 2)})
    name = "tf_serving_warmup_requests"
    run("convert", packed, b"\xff\xd8\xff", name, "--name=x", "--model=m", "--signature=s")
    records = read_file(Path(name)).records
    assert_same([value for value, _ in records], [{"x": X}, {"x": X * 2}, {"x": b"\xff\xd8\xff"}])
    assert records[2].facts == {"model": "m", "signature": "s", "kind": "predict"}


def test_records_are_never_dropped_or_changed_in_kind(run):
    with pytest.raises(Error, match="one value, got 3; take one with --record"):
        run("convert", SEVERAL, "out.npz")
    said = run("convert", SEVERAL, "out.npz", "--record=2")
    assert result("out.npz")["x"].shape == (2, 4)
    assert "Not carried over: model, signature, version, output_filter" in said
    with pytest.raises(Error, match="this one is regress"):
        run("convert", sample("warmup/regress/tf_serving_warmup_requests"), "out.tfrecord")


def test_a_triton_body_comes_with_its_header(run):
    said = run("convert", sample("triton_request/class_count.bin"), "out", "--to=triton-request")
    assert said.endswith("Inference-Header-Content-Length: 261\n")
    assert read_file(Path("out")).records[0].facts == read_file(Path("file0")).records[0].facts
