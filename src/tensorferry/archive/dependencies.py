"""Records in an archive what its server has to have."""

from __future__ import annotations

import json
from pathlib import Path

import torch

from tensorferry.archive.stage import Stage
from tensorferry.files.models import ModelFormat, model_format
from tensorferry.files.needs import RUNTIME_FILE, Needs, needs_of_model
from tensorferry.files.requirements import read_requirements, requirements_in, unmet
from tensorferry.runner.loading.versions import saved_with


def add_requirements(stage: Stage, path: Path) -> list[str]:
    """Returns those that this environment does not meet."""
    data = "".join(f"{line}\n" for line in read_requirements(path)).encode()
    stage.place("requirements.txt", "requirements-file").write_bytes(data)
    return unmet(requirements_in(data)[0])


def add_needs(stage: Stage) -> Needs:
    kind, version = None, str(torch.__version__)
    file = stage.options.get("serialized-file")
    if "model-file" in stage.options:
        kind = ModelFormat.SOURCE
    elif file:
        kind = model_format(file)
    elif (stage.files / "pretrained" / "config.json").is_file():
        kind = ModelFormat.HUGGING_FACE
    saved = saved_with(file) if file and kind is ModelFormat.EXPORT else None
    needs = needs_of_model(kind, saved or version, version)
    stage.place(RUNTIME_FILE).write_text(json.dumps(needs._asdict()))
    return needs
