"""Restores a worker's CUDA_VISIBLE_DEVICES. `gpus.py` installs this file as `sitecustomize`."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

VISIBLE, NAMES = "CUDA_VISIBLE_DEVICES", "TENSORFERRY_GPU_NAMES"


def _restore_names() -> None:
    """For a model that spans several GPUs, the frontend has kept only some of the numbers."""
    names = os.environ.pop(NAMES).split(",")
    os.environ[VISIBLE] = ",".join(names[int(number)] for number in os.environ[VISIBLE].split(","))


def _run_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if NAMES in os.environ and sys.argv[0].endswith("model_service_worker.py"):
        _restore_names()
    _run_shadowed_sitecustomize()
