"""The `torchserve --start` process tree."""

from __future__ import annotations

import itertools
import locale
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from tensorferry.engines import settings as server_settings
from tensorferry.engines.tree import GRACE_S, ProcessTree
from tensorferry.errors import Error, quoted

_JAVA = 17
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_GPU = re.compile(r"[0-9]+|(GPU|MIG)-.+")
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
        inherited["JAVA_HOME"] = str(_java_home())
        if _VISIBLE in inherited:
            inherited[_VISIBLE] = gpu_numbers(inherited[_VISIBLE])
            if not inherited[_VISIBLE]:  # which the frontend would take for all of them
                settings = {**settings, "number_of_gpu": "0"}
        server_settings.write(settings, folder)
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


def gpu_numbers(visible: str) -> str:
    """The GPUs that CUDA reads in that list, which ends at the first entry that names none."""
    gpus = list(itertools.takewhile(_GPU.fullmatch, map(str.strip, visible.split(","))))
    if not all(map(str.isdecimal, gpus)):
        raise Error(
            f"TorchServe takes only numbers in {_VISIBLE}, and got {quoted(visible)}; give the "
            "numbers that `nvidia-smi -L` lists, or use the native server"
        )
    return ",".join(gpus)


def _java_home() -> Path:
    """The first Java that is new enough, from JAVA_HOME, PATH, or the .java that make installs."""
    on_path = shutil.which("java")
    homes = [os.environ.get("JAVA_HOME"), on_path and Path(on_path).parents[1]]
    for home in (Path(home) for home in [*homes, Path(sys.prefix).parent / ".java"] if home):
        try:
            said = subprocess.run([home / "bin" / "java", "-version"], capture_output=True).stderr
        except OSError:
            continue
        if (version := re.search(rb'version "(\d+)', said)) and int(version[1]) >= _JAVA:
            return home
    raise Error(
        f"TorchServe needs Java {_JAVA}, and none was found. Install it with: "
        f"sudo apt-get install openjdk-{_JAVA}-jre-headless "
        f"(or: conda install -c conda-forge openjdk={_JAVA})"
    )
