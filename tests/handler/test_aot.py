"""AOTInductor checks nothing, so the handler has to."""

import shutil

import pytest
import torch
from torch.export import Dim

from benchmarks.loader import Worker
from tensorferry import Error, InvalidInput, encode
from tests.handler.asking import ask
from tests.paths import TENSOR_HANDLER


class Scaled(torch.nn.Module):
    def forward(self, image, shift, scale):
        return image * scale + shift[:, None, None, None]


def request(rows, **changes):
    return {"image": torch.rand(rows, 3, 4, 5), "shift": torch.rand(rows), "scale": 2.0} | changes


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    example = request(2)
    example["image"] = example["image"].contiguous(memory_format=torch.channels_last)
    batch = {0: Dim("batch", max=16)}
    shapes = {"image": batch, "shift": batch, "scale": None}
    program = torch.export.export(Scaled(), (), example, dynamic_shapes=shapes)
    path = tmp_path_factory.mktemp("aot") / "scaled.pt2"
    return torch._inductor.aoti_compile_and_package(program, package_path=str(path))


@pytest.fixture
def worker(package, tmp_path):
    shutil.copy(package, tmp_path / "any.name")
    (tmp_path / "example-1.safetensors").write_bytes(encode(request(1)))
    return Worker(tmp_path, TENSOR_HANDLER, serializedFile="any.name")


def test_one_row_and_many_in_the_memory_order_that_it_was_built_for(worker):
    for requests in ([request(1)], [request(1), request(5)], [request(9), request(9)]):
        torch.testing.assert_close(ask(worker, *requests), [Scaled()(**r) for r in requests])


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (request(2, image=torch.rand(2, 3, 4, 5).double()), "expected float32 [batch, 3, 4, 5]"),
        (request(2, image=torch.rand(2, 3, 4, 6)), "got float32 [2, 3, 4, 6]"),
        (request(2, shift=torch.rand(1)), "is 1 here but 2"),
        (request(17), "at most 16"),
        (request(0), "at least 1"),
        (request(2, scale=3.0), "compiled with the value 2.0"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_it_never_sees_another_input(worker, value, cause):
    worker.handler.model._compiled = None  # reaching it would be an InferenceError
    [error] = ask(worker, value)
    assert isinstance(error, InvalidInput)
    assert cause in str(error)


def test_a_constant_that_no_example_shows_fails_the_load(package, tmp_path):
    shutil.copy(package, tmp_path)
    with pytest.raises(Error, match="add an example"):
        Worker(tmp_path, TENSOR_HANDLER, serializedFile="scaled.pt2")
