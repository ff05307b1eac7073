import functools

import pytest
import torch

import tensorferry
from tests.handlers.net import Net


@pytest.fixture
def pack(tmp_path):
    return functools.partial(tensorferry.pack, name="m", store=tmp_path / "store", progress=False)


@pytest.fixture(scope="package")
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="package")
def net_archive(net, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    return tensorferry.pack(
        torch.jit.script(net), name="net", examples=[torch.zeros(1, 4)], store=store, batch_size=4
    )
