import pytest
import torch

NEEDS_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device"),
]


def on_gpu(test):
    for mark in NEEDS_GPU:
        test = mark(test)
    return test


def gpu_or(other, gpu):
    """Parameters for a test whose body runs both without a GPU and on one."""
    return [pytest.param(other, id="no GPU"), pytest.param(gpu, id="GPU", marks=NEEDS_GPU)]
