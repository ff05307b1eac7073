"""Checks that real TensorFlow reads what we write, and that we read what it writes.

python scripts/check_tensorflow.py PYTHON_THAT_HAS_TENSORFLOW
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from tensorferry.files.binary.warmup import WarmupRequest, write_warmup
from tensorferry.files.readers import read_file
from tensorferry.interop.arrays import Strings, raw_bytes, to_array
from tensorferry.interop.tensor_proto import write_tensor_proto
from tensorferry.wire.dtypes import DTYPES, dtype_name, to_torch

OTHER_SIDE = Path(__file__).with_name("tensorflow_side.py")


def samples() -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    values: dict[str, Any] = {"strings": [[b"cat", b""], [b"\0\xff", b"x" * 300]], "string": b"one"}
    for dtype in (*map(to_torch, DTYPES), torch.complex128):
        numbers = torch.randn(3, 200, generator=generator) * 40
        tensor = numbers > 0 if dtype is torch.bool else numbers.to(torch.int8).to(dtype)
        name = dtype_name(dtype)
        values |= {name: tensor.T, f"{name}-0d": tensor[0, 1], f"{name}-empty": tensor[:0]}
    return values


def described(value: Any) -> list[Any]:
    """In the form that the other side reports."""
    array = to_array(value)
    if isinstance(array, Strings):
        return ["string", list(array.shape), [item.hex() for item in array.items]]
    return [dtype_name(array.dtype), list(array.shape), raw_bytes(array).hex()]


def check(what: str, got: dict[str, Any], expected: dict[str, Any]) -> None:
    if wrong := [name for name in got | expected if got.get(name) != expected.get(name)]:
        sys.exit(f"FAILED: {what}: {', '.join(wrong)}")
    print(f"ok: {what} ({len(expected)})")


def main(python: str, folder: Path) -> None:
    values = samples()
    expected = {name: described(value) for name, value in values.items()}
    for name, value in values.items():
        (folder / f"{name}.pb").write_bytes(write_tensor_proto(value))
    requests = [WarmupRequest(values, "demo"), WarmupRequest({"x": torch.ones(1)}, "demo", "other")]
    (folder / "ours").write_bytes(write_warmup(requests))

    quiet = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2", "TF_ENABLE_ONEDNN_OPTS": "0"}
    subprocess.run([python, OTHER_SIDE, folder], check=True, env=quiet)
    report = json.loads((folder / "report.json").read_text())
    print(f"TensorFlow {report['version']}")
    check("it parses our TensorProtos", report["tensors"], expected)
    check(
        "it reads our warmup file",
        report["warmup"],
        {"demo/serving_default": expected, "demo/other": {"x": described(torch.ones(1))}},
    )

    for writer in ("serialize_tensor", "make_tensor_proto"):
        names = [name for name in values if writer == "make_tensor_proto" or "float8" not in name]
        files = {name: read_file(folder / f"{name}.{writer}") for name in names}
        got = {name: described(contents.records[0].value) for name, contents in files.items()}
        check(f"we read its {writer}", got, {name: expected[name] for name in names})
    records = read_file(folder / "theirs.gz").records
    batch = {"n": described([[1], [-2]]), "q": described([[b"shared"], [b"shared"]])}
    check(
        "we read its gzipped warmup file",
        {facts["kind"]: {k: described(v) for k, v in value.items()} for value, facts in records},
        {"predict": expected, "classify": batch, "regress": batch, "multi-inference": batch},
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
