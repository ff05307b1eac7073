"""The `torchserve --start` process tree."""

from __future__ import annotations

import locale
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from tensorferry import worker
from tensorferry.engines import settings as server_settings
from tensorferry.engines.logs import HOOK_FOLDER
from tensorferry.engines.torchserve import gpus, worker_hook
from tensorferry.engines.tree import GRACE_S, ProcessTree

_PROBES = Path(worker.__file__).with_name("probes.py")  # importing it would import torch
_START = ["--start", "--foreground", "--ncs", "--ts-config", "config.properties"]


class TorchServeProcess(ProcessTree):
    """`folder` has the models in its `store/`."""

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, str],
        environment: Mapping[str, str],
        on_line: Callable[[str], object] | None = None,
    ) -> None:
        inherited = {key: value for key, value in os.environ.items() if key != "TS_CONFIG_FILE"}
        no_gpus = {"number_of_gpu": "0"} if gpus.are_hidden(inherited) else {}
        server_settings.write({**settings, **no_gpus}, folder)
        inherited |= gpus.variables(inherited) | _install_hook(inherited, folder)
        if locale.nl_langinfo(locale.CODESET) == "ANSI_X3.4-1968":
            inherited["LC_ALL"] = "C.UTF-8"  # in the C locale, Java cannot name a non-ASCII path
        store = settings.get("model_store", "store")  # from which the API registers archives
        torchserve = [sys.executable, "-m", "ts.model_server", *_START, "--model-store", store]
        super().__init__(torchserve, folder, {**inherited, **environment}, on_line)

    def _stop_gracefully(self, tree: Sequence[psutil.Process], *, drain: bool) -> None:
        frontends = [p for p in tree if "org.pytorch.serve.ModelServer" in p.cmdline()]
        if drain and frontends:
            frontends[0].terminate()
            self._launcher.wait(GRACE_S)


def _install_hook(environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Returns the environment variable that makes each worker run `worker_hook`."""
    (site := folder / HOOK_FOLDER).mkdir()
    shutil.copy(worker_hook.__file__, site / "sitecustomize.py")
    shutil.copy(_PROBES, site / worker_hook.PROBES_FILE)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), environment.get("PYTHONPATH")]))}
