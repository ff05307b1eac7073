"""AOTInductor checks nothing, so the handler has to."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch.export import Dim

from benchmarks.loader import Worker
from tensorferry import Error, InvalidInput, encode
from tensorferry.runner.loading.aot import AotModel
from tests.compat import needs_torch
from tests.handler.asking import ask
from tests.handler.gpu.test_loading import edited
from tests.paths import TENSOR_HANDLER

pytestmark = needs_torch("2.9", "AOTInductor packages")


@pytest.fixture(scope="module", autouse=True)
def quick_builds():
    """Probing the CPU, precompiling headers and optimising would take most of this file's time."""
    from torch._inductor import config

    options = {
        "cpp.vec_isa_ok": False,
        "aot_inductor.precompile_headers": False,
        "aot_inductor.compile_wrapper_opt_level": "O0",
    }
    with config.patch(options):
        yield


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


def test_a_package_for_the_cpu_runs_there_beside_a_gpu(package):
    value = request(2)
    model = AotModel(Path(package), torch.device("cuda", 1))
    torch.testing.assert_close(model(**value), Scaled()(**value))


def test_a_package_for_a_gpu_is_refused_on_the_cpu(package, tmp_path):
    def for_cuda(name, data):
        return data.replace(b'"cpu"', b'"cuda"') if name.endswith("metadata.json") else data

    edited(shutil.copy(package, tmp_path), for_cuda)
    with pytest.raises(Error, match="compiled for cuda, and the worker's device is cpu"):
        Worker(tmp_path, TENSOR_HANDLER, serializedFile="scaled.pt2")


class Framed(torch.nn.Module):
    def forward(self, x):
        if x.shape[1] % 4:
            x = torch.nn.functional.pad(x, (0, 4 - x.shape[1] % 4))
        return x.reshape(x.shape[0], -1, 4).sum(-1)


@pytest.fixture(scope="module")
def framed_packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("framed")
    for name, width in (("guarded", Dim.AUTO), ("derived", 4 * Dim("frames"))):
        free = [{0: Dim("batch"), 1: width}]
        program = torch.export.export(Framed(), (torch.ones(2, 16),), dynamic_shapes=free)
        torch._inductor.aoti_compile_and_package(program, package_path=str(folder / f"{name}.pt2"))
    return folder


@pytest.fixture
def framed(framed_packages, tmp_path):
    def load(name, *widths, declared=False, batching="auto"):
        shutil.copy(framed_packages / f"{name}.pt2", tmp_path / "m.pt2")
        for width in widths:
            (tmp_path / f"example-{width}.safetensors").write_bytes(encode(torch.ones(2, width)))
        inputs = {"x": {"dtype": "float32", "shape": ["batch", "time"]}} if declared else None
        settings = {"inputs": inputs, "batching": batching}
        (tmp_path / "c.yaml").write_text(yaml.safe_dump({"tensorferry": settings}))
        return Worker(tmp_path, TENSOR_HANDLER, serializedFile="m.pt2", configFile="c.yaml")

    return load


@pytest.mark.parametrize(
    ("name", "widths", "declared"),
    [
        ("guarded", [16], False),
        ("guarded", [8, 16], False),
        ("derived", [16], False),
        ("derived", [8, 16], True),
    ],
)
def test_the_batch_is_free_and_other_axes_take_the_examples_sizes(framed, name, widths, declared):
    worker = framed(name, *widths, declared=declared, batching="always")
    requests = [torch.rand(rows, width) for rows in (1, 5) for width in widths]
    *replies, error = ask(worker, *requests, torch.rand(2, 10))
    torch.testing.assert_close(replies, [Framed()(x) for x in requests])
    assert isinstance(error, InvalidInput)
    assert "share a pass" in worker.runner.notes[0]


def test_compiled_code_cannot_be_watched_so_it_runs_alone_by_default(framed):
    assert "run alone: what compiled code does" in framed("guarded", 16).runner.notes[0]


def test_other_sizes_have_to_be_declared(framed):
    with pytest.raises(Error, match=r"add an example of each size.*or declare inputs"):
        framed("guarded")
    x = torch.rand(3, 24)
    torch.testing.assert_close(ask(framed("guarded", declared=True), x), [Framed()(x)])
