"""The `torchserve --start` process tree, its folder and its output."""

from __future__ import annotations

import collections
import contextlib
import functools
import locale
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from tensorferry.hosts.direct.registry import FOLDER_NAME, STOPPING
from tensorferry.server import gpus
from tensorferry.server import settings as server_settings
from tensorferry.server.draining import direct_calls_finished
from tensorferry.server.failures import warning_in

_KEPT_LINES = 20_000
_GRACE_S = 30  # a client's default timeout
_LEAST_GRACE_S = 5
_MAX_FOLDER_CHARS = 80  # worker sockets go in the folder, and their paths end at 104

# Our end of stdin closes however this process dies, even by SIGKILL; the tree then ends itself.
_WITH_WATCHDOG = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$TEMP"; kill -s KILL 0) & exec "$@"'
_START = ["--start", "--foreground", "--ncs", "--ts-config", "config.properties"]

_running: weakref.WeakSet[TorchServeProcess] = weakref.WeakSet()


def new_folder() -> Path:
    roomy = len(os.fsencode(tempfile.gettempdir())) + 24 < _MAX_FOLDER_CHARS
    folder = Path(tempfile.mkdtemp(prefix="tensorferry-", dir=None if roomy else "/tmp"))
    (folder / "store").mkdir()
    return folder


class TorchServeProcess:
    """Runs in `folder`, which holds `store/`, and which `stop` deletes."""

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
        inherited |= gpus.variables(inherited, folder)
        self.folder = folder
        self.is_stopping = False
        self.lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        self.listeners = [on_line or functools.partial(_show_warning, set())]
        if locale.nl_langinfo(locale.CODESET) == "ANSI_X3.4-1968":
            inherited["LC_ALL"] = "C.UTF-8"  # in the C locale, Java cannot name a non-ASCII path
        torchserve = [sys.executable, "-m", "ts.model_server", *_START, "--model-store", "store"]
        self._launcher = subprocess.Popen(
            ["/bin/sh", "-c", _WITH_WATCHDOG, "sh", *torchserve],
            cwd=folder,
            # The pid file and the sockets live in the temp folder, so each server needs its own.
            env={**inherited, **environment, "TMPDIR": str(folder), "TEMP": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        _running.add(self)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._launcher.pid

    def is_running(self) -> bool:
        return self._launcher.poll() is None

    def stop(self, *, drain: bool = True) -> None:
        """With `drain`, calls in flight get some seconds to finish."""
        assert self._launcher.stdin
        if self._launcher.stdin.closed:
            return
        self.is_stopping = True
        tree = []
        try:
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                if self.is_running():
                    tree = psutil.Process(self.pid).children(recursive=True)
                frontends = [p for p in tree if "org.pytorch.serve.ModelServer" in p.cmdline()]
                if drain and frontends:
                    # The frontend knows nothing of direct calls, and would kill their workers.
                    end = time.monotonic() + _GRACE_S
                    folders = self.folder.glob(f"models/*/{FOLDER_NAME}")
                    with direct_calls_finished(folders, STOPPING, end):
                        frontends[0].terminate()
                        self._launcher.wait(max(end - time.monotonic(), _LEAST_GRACE_S))
        finally:
            # The watchdog keeps the group alive, so its id cannot have passed to anyone else.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._launcher.stdin.close()
            self._launcher.wait()
            self._reader.join(_GRACE_S)
            psutil.wait_procs(tree, timeout=0.5)
            shutil.rmtree(self.folder, ignore_errors=True)

    def log(self, line: str) -> None:
        self.lines.append(line)
        for listener in self.listeners:
            with contextlib.suppress(
                OSError, ValueError
            ):  # a closed terminal must not stall the JVM
                listener(line)

    def _read(self) -> None:
        assert self._launcher.stdout
        with self._launcher.stdout as output:
            for line in output:
                self.log(line.rstrip("\n"))


def _show_warning(shown: set[str], line: str) -> None:
    """For a program that does not read the log. Each of a model's workers says the same."""
    if (warning := warning_in(line)) and warning not in shown:
        shown.add(warning)
        print(warning, file=sys.stderr)


def _let_go_in_child() -> None:
    """A forked child's copy of the pipe would hide its parent's end from the watchdog."""
    for process in _running:
        assert process._launcher.stdin
        process._launcher.stdin.close()


os.register_at_fork(after_in_child=_let_go_in_child)
