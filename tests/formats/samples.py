"""Files that the real tools wrote, and what expected.json says that they hold."""

import hashlib
import json
import math

import numpy as np
import torch

from tests.paths import ROOT
from tests.values import bits

FOLDER = ROOT / "tests" / "data" / "foreign"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())["files"]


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
