"""Loads the model in an archive, whatever its format."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error
from tensorferry.files.checkpoints import read_checkpoint
from tensorferry.files.models import ModelFormat, model_format
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.eager import load_class
from tensorferry.runner.loading.exported import load_exported
from tensorferry.runner.loading.hugging_face import load_pretrained
from tensorferry.runner.loading.onnx import OnnxModel
from tensorferry.runner.loading.scripted import load_script
from tensorferry.runner.loading.versions import explaining_mismatch
from tensorferry.runner.settings import Settings
from tensorferry.torch_internals import load_aot_library

_TORCH_FORMATS: dict[ModelFormat, Callable[[Path, torch.device], Any]] = {
    ModelFormat.TORCHSCRIPT: load_script,
    ModelFormat.EXPORT: load_exported,
    ModelFormat.AOT: AotModel,
}


def load_model(
    folder: Path, manifest: Mapping[str, str], settings: Settings, device: torch.device
) -> Any:
    path = folder / manifest["serializedFile"] if manifest.get("serializedFile") else None
    if manifest.get("modelFile"):
        return load_class(folder / manifest["modelFile"], path, settings).to(device).eval()
    if path is not None and path.suffix == ".so":  # AOTInductor before it had packages
        return load_aot_library(str(path), str(device))

    if path is not None:
        kind = model_format(path)
        if kind is ModelFormat.ONNX:
            return OnnxModel(path, device)
        if kind in _TORCH_FORMATS:
            with explaining_mismatch(path, kind):
                return _TORCH_FORMATS[kind](path, device)

    # `pack` puts the model in "pretrained". An extra file or folder may hold a config.json too.
    likeliest = [folder / "pretrained" / "config.json", folder / "config.json"]
    for config in [*likeliest, *sorted(folder.glob("*/config.json"))]:
        if config.is_file():
            return load_pretrained(config.parent, settings).to(device).eval()
    if path is None:
        raise Error(
            "the archive holds no model; pack one, give it to tensorferry.load as model=, "
            "or override the handler's load"
        )
    raise weights_alone(path)


def weights_alone(path: Path) -> Error:
    if model_format(path) is ModelFormat.CHECKPOINT:
        read_checkpoint(path)  # raises a more specific error for a pickled module
    return Error(
        f"{path} holds weights but no model; give the .py file with its class as well "
        f"(tensorferry pack model.py --weights {path}, or the archiver's --model-file)"
    )
