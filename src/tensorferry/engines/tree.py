"""Runs a server's processes, collects their output, and ends them if this process dies."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from tensorferry.engines.logs import as_json, warning_in

GRACE_S = 30  # for calls in flight to finish; equal to a client's default timeout
LOG_SETTLE_S = 0.5  # for the rest of a failure's lines to reach the log

_KEPT_LINES = 20_000
_TO_CLEAN_UP_S = 0.5

# The watchdog is a shell that reads stdin. That pipe closes however this process dies, even by
# SIGKILL, and the watchdog then deletes the folder and kills the process group.
_WITH_WATCHDOG = 'exec 3<&0; (read -r _ <&3; {}; rm -rf -- "$TEMP"; kill -s KILL 0) & exec "$@"'

_running: weakref.WeakSet[ProcessTree] = weakref.WeakSet()


def new_folder(max_chars: int = 80) -> Path:
    """A folder with a short path, as it holds Unix sockets, whose paths may have 104 characters."""
    fits = len(os.fsencode(tempfile.gettempdir())) + 24 < max_chars
    return Path(tempfile.mkdtemp(prefix="tensorferry-", dir=None if fits else "/tmp"))


class ProcessTree:
    """Runs `command` in `folder`, which `stop` deletes."""

    _on_orphaned = ":"  # shell code that the watchdog runs first, if this process has died

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        on_line: Callable[[str], object] | None = None,
        log_format: str = "text",
    ) -> None:
        self._is_json = log_format == "json"
        self.folder = folder
        self.lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        self.listeners = [on_line or functools.partial(_show_warning, set())]
        self._launcher = subprocess.Popen(
            ["/bin/sh", "-c", _WITH_WATCHDOG.format(self._on_orphaned), "sh", *command],
            cwd=folder,
            # Pid files and sockets live in the temp folder, so each server needs its own.
            env={**environment, "TMPDIR": str(folder), "TEMP": str(folder)},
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

    def await_output(self) -> None:
        """After the command has exited, give its last lines a moment to reach `lines`."""
        self._reader.join(LOG_SETTLE_S)

    def stop(self, *, drain: bool = True) -> None:
        """With `drain`, calls in flight get some seconds to finish."""
        assert self._launcher.stdin
        if self._launcher.stdin.closed:
            return
        tree = []
        try:
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                if self.is_running():
                    tree = psutil.Process(self.pid).children(recursive=True)
                    self._stop_gracefully(tree, drain=drain)
        finally:
            # The watchdog keeps the process group alive, so its id cannot have been reused.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._reader.join(_TO_CLEAN_UP_S)  # the native server's zygote ends its own children
            for process in tree:  # Ray gives each of its workers a group of its own
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._launcher.stdin.close()
            self._launcher.wait()
            self._reader.join(GRACE_S)
            psutil.wait_procs(tree, timeout=0.5)
            shutil.rmtree(self.folder, ignore_errors=True)

    def log(self, line: str) -> None:
        line = as_json(line) if self._is_json else line
        self.lines.append(line)
        for listener in self.listeners:
            # A closed terminal must not stall the server.
            with contextlib.suppress(OSError, ValueError):
                listener(line)

    def _stop_gracefully(self, tree: Sequence[psutil.Process], *, drain: bool) -> None:
        """Subclasses shut down cleanly here. Any process that remains afterwards is killed."""

    def _read(self) -> None:
        assert self._launcher.stdout
        with self._launcher.stdout as output:
            for line in output:
                self.log(line.rstrip("\n"))


def _show_warning(shown: set[str], line: str) -> None:
    """Print each warning once, although every worker of a model logs it."""
    if (warning := warning_in(line)) and warning not in shown:
        shown.add(warning)
        print(warning, file=sys.stderr)


def _close_pipes_in_child() -> None:
    """While a forked child held the pipe open, the watchdog would not notice the parent's death."""
    for process in _running:
        assert process._launcher.stdin
        process._launcher.stdin.close()


os.register_at_fork(after_in_child=_close_pipes_in_child)
