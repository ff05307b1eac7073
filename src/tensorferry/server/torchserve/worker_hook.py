"""Runs at the start of every worker, whatever its handler, as `sitecustomize`.

It must not import tensorferry, as an archive carries a copy of its own.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import logging
import os
import sys
import traceback
from pathlib import Path

VISIBLE, NAMES = "CUDA_VISIBLE_DEVICES", "TENSORFERRY_GPU_NAMES"
ERRORS = "TENSORFERRY_WORKER_ERRORS"  # a folder, with a file for each worker that has failed

_WORKER_SCRIPT = "model_service_worker.py"


class _ErrorSaver(logging.Filter):
    """Saves the error that ends the worker.

    TorchServe logs it, but then the frontend closes the worker's output without reading the rest.
    On a busy machine, that loses the traceback.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._is_saved = path, False

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        # Only the first error is the cause. A second one just gives its status code.
        if error is not None and record.filename == _WORKER_SCRIPT and not self._is_saved:
            self._is_saved = True
            draft = self._path.with_suffix(f".{os.getpid()}")
            with contextlib.suppress(OSError):  # the error must still be logged
                draft.write_text(_describe(error), encoding="utf-8", errors="backslashreplace")
                draft.replace(self._path)
        return True


def _describe(error: BaseException) -> str:
    # If a handler's import fails, TorchServe looks for it among its own, and fails there too.
    if isinstance(error, ImportError) and (error.name or "").startswith("ts.torch_handler."):
        error = error.__context__ or error
    return "".join(traceback.format_exception_only(type(error), error)).strip()


def _worker_id() -> str:
    """The id is the worker's port, or the number that ends its socket's name."""
    option = "--sock-name" if "--sock-name" in sys.argv else "--port"
    return sys.argv[sys.argv.index(option) + 1].rpartition(".")[2]


def _restore_gpu_names() -> None:
    """For a model that spans several GPUs, the frontend has kept only some of the numbers."""
    names = os.environ.pop(NAMES).split(",")
    os.environ[VISIBLE] = ",".join(names[int(number)] for number in os.environ[VISIBLE].split(","))


def _run_shadowed_sitecustomize() -> None:
    own = [Path(entry) for entry in sys.path].index(Path(__file__).parent)
    spec = importlib.machinery.PathFinder.find_spec(__name__, sys.path[own + 1 :])
    if spec and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if sys.argv[0].endswith(_WORKER_SCRIPT):
        if ERRORS in os.environ:
            logging.root.addFilter(_ErrorSaver(Path(os.environ[ERRORS], _worker_id())))
        if NAMES in os.environ:
            _restore_gpu_names()
    _run_shadowed_sitecustomize()
