"""Records in an archive the Python, torch and packages that its server needs."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch

from tensorferry.archive.stage import Stage
from tensorferry.files.mar import PICKLED_HANDLER
from tensorferry.files.models import ModelFormat, model_format
from tensorferry.files.needs import RUNTIME_FILE, Needs, needs_of_model, needs_of_pretrained
from tensorferry.files.requirements import read_requirements, requirements_in, unmet
from tensorferry.runner.loading.versions import environment, saved_with


def add_requirements(stage: Stage, path: Path) -> list[str]:
    """Stage a requirements file. Returns the requirements that this environment does not meet."""
    data = "".join(f"{line}\n" for line in read_requirements(path)).encode()
    stage.place("requirements.txt", "requirements-file").write_bytes(data)
    return unmet(requirements_in(data)[0])


def add_needs(stage: Stage) -> Needs:
    needs = _needs(stage, str(torch.__version__))
    if (stage.files / PICKLED_HANDLER).exists():
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        needs = needs._replace(python=python, has_bytecode=True)
    record = {**needs._asdict(), "environment": environment()}
    stage.place(RUNTIME_FILE).write_text(json.dumps(record))
    return needs


def _needs(stage: Stage, version: str) -> Needs:
    if "model-file" in stage.options:
        return needs_of_model(ModelFormat.SOURCE, version, version)
    if file := stage.options.get("serialized-file"):
        kind = model_format(file)
        saved = saved_with(file) if kind is ModelFormat.EXPORT else None
        return needs_of_model(kind, saved or version, version)
    if (stage.files / "pretrained" / "config.json").is_file():
        return needs_of_pretrained(stage.files / "pretrained", version)
    return needs_of_model(None, version, version)
