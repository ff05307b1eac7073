"""What lets the tests run on Python 3.9 and torch 2.4 too."""

import contextlib

import pytest
import torch

TRACING_ONNX_EXPORTER = {"dynamo": False} if torch.__version__ >= "2.5" else {}


def needs_torch(version, feature):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"{feature}: torch {version}")


def zip_equal(*iterables):
    lists = list(map(list, iterables))
    assert len(set(map(len, lists))) == 1, f"unequal lengths: {list(map(len, lists))}"
    return zip(*lists)


@contextlib.asynccontextmanager
async def aclosing(generator):
    try:
        yield generator
    finally:
        await generator.aclose()
