"""Prepares a TorchServe worker, whatever its handler.

It restores GPU names, saves the worker's error, and keeps probes out of others' batches.

`process.py` installs this file as `sitecustomize`, so Python runs it first. It must not import
tensorferry, as an archive carries a copy of its own.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import logging
import os
import runpy
import sys
from pathlib import Path
from typing import Any

VISIBLE, NAMES = "CUDA_VISIBLE_DEVICES", "TENSORFERRY_GPU_NAMES"
PROBES_FILE = "probes.py"  # a copy of hosts/probes.py, beside this file

_FOLDER = Path(__file__).parent
_WORKER_SCRIPT = "model_service_worker.py"


class _ErrorSaver(logging.Filter):
    """Saves the exception that ends the worker, at the moment when TorchServe logs it.

    The frontend closes a failed worker's output without reading the rest. On a busy machine, the
    log then lacks the traceback.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._is_saved = path, False

    def filter(self, record: logging.LogRecord) -> bool:
        _, error, trace = sys.exc_info()
        is_fatal = trace and trace.tb_frame.f_code.co_filename.endswith(_WORKER_SCRIPT)
        # After the cause, TorchServe may raise an error of its own: "500 - Unknown exception".
        if error is not None and is_fatal and not self._is_saved:
            self._is_saved = True
            draft = self._path.with_name(f"draft-{os.getpid()}")
            with contextlib.suppress(OSError):  # the error must still be logged
                draft.write_text(_describe(error), encoding="utf-8", errors="backslashreplace")
                draft.replace(self._path)
        return True


def _describe(error: BaseException) -> str:
    # If a handler's import fails, TorchServe looks for it among its own, and fails there too.
    is_fallback = isinstance(error, ImportError) and "ts.torch_handler." in (error.name or "")
    if is_fallback and isinstance(error.__context__, ImportError):
        error = error.__context__
    kind = "" if type(error).__module__ == "tensorferry.errors" else type(error).__name__
    summary = ": ".join(filter(None, [kind, str(error)]))
    return "\n".join([summary, *getattr(error, "__notes__", [])])


def _worker_id() -> str:
    """The id is the worker's port, or the number that ends its socket's name."""
    option = "--sock-name" if "--sock-name" in sys.argv else "--port"
    return sys.argv[sys.argv.index(option) + 1].rpartition(".")[2]


def _restore_gpu_names() -> None:
    """For a model that spans several GPUs, the frontend has kept only some of the numbers."""
    names = os.environ.pop(NAMES).split(",")
    os.environ[VISIBLE] = ",".join(names[int(number)] for number in os.environ[VISIBLE].split(","))


def _without_hook(path: list[str]) -> list[str]:
    return [entry for entry in path if Path(entry) != _FOLDER]


def _prepare_worker() -> None:
    logging.root.addFilter(_ErrorSaver(_FOLDER / _worker_id()))
    if NAMES in os.environ:
        _restore_gpu_names()
    # The handler's own child processes have no use for this file.
    entries = os.environ["PYTHONPATH"].split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(_without_hook(entries))


def _intercept_probes() -> None:
    from ts.service import Service

    set_socket = Service.set_cl_socket  # the worker calls this once its handler has loaded
    intercept = runpy.run_path(str(_FOLDER / PROBES_FILE))["intercept"]

    def set_socket_and_intercept(service: Any, connection: Any) -> None:
        set_socket(service, connection)
        intercept(service)

    Service.set_cl_socket = set_socket_and_intercept


def _run_shadowed_sitecustomize() -> None:
    # The user's sitecustomize may search sys.path for another, and must not find this file again.
    sys.path[:] = _without_hook(sys.path)
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    is_worker = sys.argv[0].endswith(_WORKER_SCRIPT)
    if is_worker:
        _prepare_worker()
    try:
        _run_shadowed_sitecustomize()
    finally:
        if is_worker:  # last, as this imports torch
            _intercept_probes()
