"""Reports which device a model runs on, and warns if it is the CPU when a GPU was intended."""

from __future__ import annotations

import os

import torch

from tensorferry.runner.core import Runner
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.onnx import OnnxModel

_IF_MEANT = "If you want the CPU, put deviceType: cpu in the model's config"


def report_device(runner: Runner) -> None:
    device = runner.handler.device
    name = f" ({_described(device)})" if device.type == "cuda" else ""
    runner.notes.append(f"device: {device}{name}")
    why = _why_no_gpu(runner) if device.type == "cpu" else _why_unused(runner)
    if why:
        runner.warnings.append(f"the model runs on the CPU: {why}. {_IF_MEANT}")


def _described(gpu: torch.device) -> str:
    """A worker that is shown one MIG instance calls it cuda:0, whichever it is."""
    kind = torch.cuda.get_device_name(gpu)
    name = _only_name()
    return f"{kind}, {name}" if name else kind


def _only_name() -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return visible if visible.startswith("MIG-") and "," not in visible else None


def _why_no_gpu(runner: Runner) -> str | None:
    wanted = str((runner.handler.model_yaml_config or {}).get("deviceType")).lower()
    gpu_id = runner.handler.context.system_properties.get("gpu_id")
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if wanted == "cpu" or (are_hidden and wanted != "gpu"):
        return None
    if torch.cuda.is_available():
        return (
            "torch finds a GPU, but the server gave this worker none. Check its number_of_gpu. "
            "TorchServe finds GPUs only if nvidia-smi is on its PATH, or CUDA_VISIBLE_DEVICES "
            "names them"
        )
    if gpu_id is None and wanted != "gpu":
        return None
    given = _only_name() or f"GPU {gpu_id}"
    meant = "deviceType is gpu" if gpu_id is None else f"the worker was given {given}"
    if are_hidden:
        return f"{meant}, but CUDA_VISIBLE_DEVICES hides every GPU"
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return f"{meant}, but torch {torch.__version__} is built without CUDA"
    return (
        f"{meant}, but torch {torch.__version__} finds none that it can use. Check that the "
        f"driver is on the library path, and supports CUDA {torch.version.cuda}"
    )


def _why_unused(runner: Runner) -> str | None:
    model = runner.loaded
    if isinstance(model, OnnxModel) and not model.uses_gpu:
        return (
            "ONNX Runtime has no working CUDA provider. Uninstall onnxruntime, and install "
            "onnxruntime-gpu with the CUDA and cuDNN that it needs"
        )
    if isinstance(model, AotModel) and model.device.type == "cpu":
        return "this AOTInductor package was compiled for the CPU; compile it again on a GPU"
    return None
