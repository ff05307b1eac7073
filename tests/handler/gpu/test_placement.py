"""Which device a model gets, and what its user is told."""

import subprocess
import sys

import pytest
import torch
import yaml

import tensorferry
from benchmarks.loader import Worker
from tensorferry import Error
from tensorferry.archive import trial
from tensorferry.runner import devices
from tensorferry.runner.startup.placement import report_device
from tests.compat import TRACING_ONNX_EXPORTER, needs_torch
from tests.handler.gpu.marks import on_gpu
from tests.paths import PROBE, TENSOR_HANDLER


@pytest.fixture
def gpus(monkeypatch):
    """Makes torch say that it finds so many."""

    def find(count):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Stand-in")

    return find


def test_the_device_is_logged(tmp_path, gpu_id, capsys):
    Worker(tmp_path, PROBE, gpu_id)
    device = "cpu" if gpu_id is None else f"cuda:0 ({torch.cuda.get_device_name(0)})"
    assert f"tensorferry: device: {device}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("count", "given", "config", "visible", "warning"),
    [
        (0, None, {}, None, None),
        (0, 1, {}, None, "the worker was given GPU 1, but torch"),
        (0, None, {"deviceType": "GPU"}, None, "deviceType is gpu, but torch"),
        (0, None, {"deviceType": "gpu"}, "", "CUDA_VISIBLE_DEVICES hides every GPU"),
        (0, 0, {}, "-1", None),
        (1, None, {}, None, "only if nvidia-smi is on its PATH"),
        (1, None, {"deviceType": "CPU"}, None, None),
    ],
)
def test_a_gpu_that_goes_unused_is_a_warning(
    gpus, tmp_path, monkeypatch, count, given, config, visible, warning
):
    gpus(count)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    warnings = Worker(tmp_path, PROBE, given, configFile="c.yaml").runner.warnings
    assert [warning in text for text in warnings] == [True] * bool(warning)


def test_a_gpu_that_does_not_exist_is_named(gpus):
    gpus(1)
    with pytest.raises(Error, match="given GPU 1, but torch finds only 1"):
        devices.assigned(1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_onnx_runtime_without_cuda_is_a_warning(gpus, tmp_path, gpu_id):
    pytest.importorskip("onnx")
    providers = pytest.importorskip("onnxruntime").get_available_providers()
    torch.onnx.export(
        torch.nn.ReLU(), (torch.ones(1),), tmp_path / "m.onnx", **TRACING_ONNX_EXPORTER
    )
    runner = Worker(tmp_path, TENSOR_HANDLER, gpu_id, serializedFile="m.onnx").runner
    if gpu_id is None:
        gpus(1)
        runner.handler.device = torch.device("cuda:0")
        report_device(runner)
    has_cuda = gpu_id is not None and "CUDAExecutionProvider" in providers
    assert ("install onnxruntime-gpu" in "".join(runner.warnings)) != has_cuda


@pytest.mark.parametrize(
    ("count", "config", "chosen"),
    [
        (0, {"deviceType": "gpu"}, None),
        (1, {}, 0),
        (4, {}, 1),
        (4, {"deviceType": "CPU"}, None),
        (4, {"deviceIds": [3, 0]}, 3),
        (4, {"deviceIds": [0, 4]}, 1),
    ],
)
def test_pack_tries_the_gpu_that_torchserve_would_give(
    gpus, tmp_path, monkeypatch, count, config, chosen
):
    gpus(count)
    monkeypatch.setattr(trial, "load_service", lambda folder, size, gpu_id: sys.exit([gpu_id]))
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"batchSize": 1, **config}))
    with pytest.raises(SystemExit) as loading:
        trial._load(tmp_path, "c.yaml")
    assert loading.value.code == [chosen]


def test_load_on_the_cpu_does_not_start_cuda(gpus, monkeypatch):
    gpus(1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: pytest.fail("CUDA was started"))
    with tensorferry.load(PROBE, config={"deviceType": "cpu"}) as model:
        assert model.predict(("status", torch.ones(1)))["device"] == "cpu"


@on_gpu
def test_load_follows_the_config_and_leaves_the_programs_gpu():
    last = torch.cuda.device_count() - 1
    for config, device in [({"deviceIds": [last]}, f"cuda:{last}"), ({"deviceType": "CPU"}, "cpu")]:
        with tensorferry.load(PROBE, config=config) as model:
            assert model.predict(("status", torch.ones(1)))["device"] == device
        assert torch.cuda.current_device() == 0


PRECISIONS = """
import os, sys, torch
from tensorferry.runner.batching.agreement import without_tf32
b = torch.backends
switches = b.cuda.matmul, b.mkldnn.matmul, b.cudnn.conv, b.cudnn.rnn

def state():
    found = [switch.fp32_precision for switch in switches]
    for read in torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32:
        try:
            found.append(read())
        except RuntimeError:
            found.append("refused")
    return found

for choice in sys.argv[1:]:
    exec(choice)
    before = state()
    if "tensorferry.worker.stock" not in sys.modules:
        torch.cuda.is_available, torch.cuda.get_device_capability = lambda: True, lambda: (9, 0)
        from tensorferry import TensorHandler
        assert state() == before, (choice, before, state())
    with without_tf32():
        assert "tf32" not in state(), (choice, state())
    assert state() == before, (choice, before, state())
    print("kept")
"""


@needs_torch("2.9", "fp32_precision")
def test_a_handlers_choice_of_precision_is_kept_whichever_way_it_is_made():
    choices = [
        "b.cuda.matmul.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('medium')",
        "torch.set_float32_matmul_precision('highest')",
        "b.cudnn.conv.fp32_precision = 'ieee'",
        "b.cudnn.allow_tf32 = False",
        "b.fp32_precision = 'tf32'",
    ]
    output = subprocess.check_output([sys.executable, "-c", PRECISIONS, *choices], text=True)
    assert output.split() == ["kept"] * len(choices)
