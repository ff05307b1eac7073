"""What lets the tests run on Python 3.9 and torch 2.4 too."""

import contextlib

import torch

TRACING_ONNX_EXPORTER = {"dynamo": False} if torch.__version__ >= "2.5" else {}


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
