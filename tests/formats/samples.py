"""Files that the real tools wrote, what expected.json says of them, and ways to make more."""

import functools
import hashlib
import io
import json
import math
import zipfile
from pathlib import Path

import numpy as np
import torch

from tensorferry.files.detect import Format
from tensorferry.files.mar import MANIFEST
from tensorferry.files.readers import read_contents, read_file
from tensorferry.interop.protobuf import integer_field, sized_field
from tests.paths import ROOT
from tests.values import bits

FOLDER = ROOT / "tests" / "data" / "foreign"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())["files"]
# Each format's reader by name, and under "any", the one that finds the format.
PARSERS = {"any": read_contents} | {
    kind.value: functools.partial(read_contents, kind=kind) for kind in Format
}


class Tripwire:
    """Unpickling this creates the file, which shows that a pickle's code was run."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def good(prefix=""):
    return [
        name for name, facts in EXPECTED.items() if name.startswith(prefix) and "error" not in facts
    ]


def sample(name):
    return (FOLDER / name).read_bytes()


def assert_holds(value, expected):
    if expected["dtype"] == "bytes":
        strings = np.array([bytes.fromhex(text) for text in expected["values"]], object)
        assert value == strings.reshape(expected["shape"]).tolist()
        return
    assert value.dtype == getattr(torch, expected["dtype"])
    assert list(value.shape) == expected["shape"]
    assert hashlib.sha256(bits(value)).hexdigest() == expected["sha256_raw"]
    flat = torch.view_as_real(value) if value.is_complex() else value.flatten()
    filled = [expected.get("fill")] * math.prod(expected["shape"])
    assert flat.tolist() == expected.get("values", filled)


def written_by(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def saved(value, zipped=True, **options):
    return written_by(
        lambda file: torch.save(value, file, _use_new_zipfile_serialization=zipped, **options)
    )


def zipped(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def archive(config="batchSize: 4", **members):
    manifest = {"model": {"modelName": "m", "handler": "h.py", "configFile": "c.yaml"}}
    return zipped({MANIFEST: json.dumps(manifest), "c.yaml": config, **members})


def sized(number, *parts):
    return b"".join(sized_field(number, *parts))


def proto(dtype, shape, values=b""):
    axes = b"".join(sized(2, integer_field(1, size % 2**64)) for size in shape)
    return integer_field(1, dtype) + sized(2, axes) + values


def predict_log(tensor):
    return sized(6, sized(1, sized(2, sized(1, b"x"), sized(2, tensor))))


def value_in(data):
    [record] = read_contents(data).records
    return record.value


def read_value_file(path):
    [record] = read_file(path).records
    return record.value
