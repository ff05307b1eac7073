"""Notices workers that TorchServe has lost, and replaces them.

When the frontend's thread for a worker fails, it answers the open calls and then restarts the
worker. If answering fails too, the thread ends there, and describe says READY for ever. The
worker's process is then dead, or stuck until `responseTimeout`. In an ordinary restart describe
stops saying READY at once, and after a scale-down it does not list the worker.
"""

from __future__ import annotations

import contextlib
import re
import threading
import time

import psutil

from tensorferry.server.manage.api import FAILURES, Management, Model, Refused, path_of
from tensorferry.server.torchserve.process import TorchServeProcess

_POLL_S = 1.0
_GRACE_S = 3.0  # for the frontend to notice by itself
_STARTED = re.compile(r"\S+ \w+ +W-(\d+)-\S+-stdout - \[PID\](\d+)")
_THREAD_FAILED = re.compile(
    r"\S+ \w+ +W-(\d+)-\S+(?<!-stdout|-stderr) - "
    r"(?:Backend worker (?:error|thread exception)|Out of memory error|IllegalStateException error)"
)


class WorkerWatch:
    """Runs in its own thread, until `stop` is called or the server exits."""

    def __init__(self, process: TorchServeProcess, management: Management) -> None:
        self._process = process
        self._management = management
        self._stopped = threading.Event()
        self._alive: dict[int, psutil.Process] = {}
        self._pids: dict[str, int] = {}  # by worker id
        self._suspects: dict[int, float] = {}  # by pid: when the worker died, or lost its thread
        # By model: workers listed, and how many of them are lost.
        self._padding: dict[str, tuple[int, int]] = {}
        self._scale_ups: dict[str, str] = {}  # by model: requests that have yet to succeed
        process.listeners.append(self._read)
        threading.Thread(target=self._run, name="tensorferry-watch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _read(self, line: str) -> None:
        if started := _STARTED.fullmatch(line):
            self._pids[started[1]] = int(started[2])
        elif (failed := _THREAD_FAILED.match(line)) and failed[1] in self._pids:
            self._suspects.setdefault(self._pids[failed[1]], time.monotonic())

    def _run(self) -> None:
        while not self._stopped.wait(_POLL_S) and self._should_run():
            with contextlib.suppress(*FAILURES, psutil.Error):  # the next check tries again
                self._check()

    def _should_run(self) -> bool:
        is_ending = self._stopped.is_set() or self._process.is_stopping
        return not is_ending and self._process.is_running()

    def _check(self) -> None:
        now = time.monotonic()
        alive = {p.pid: p for p in psutil.Process(self._process.pid).children(recursive=True)}
        for pid in self._alive.keys() - alive.keys():
            self._suspects.setdefault(pid, now)
        for pid in alive.keys() - self._alive.keys():  # a pid may be reused
            self._suspects.pop(pid, None)
        self._alive = alive
        self._scale_up()
        # Describing a model runs nvidia-smi for each GPU worker, so do it only if one is suspect.
        overdue = {pid for pid, since in self._suspects.copy().items() if now - since > _GRACE_S}
        if not overdue:
            return
        lost = set()
        for model in self._management.models():
            pids = {w["pid"] for w in model["workers"] if w["status"] == "READY"} & overdue
            if pids and self._should_run():
                self._replace(model, pids)
            lost |= pids
        for pid in overdue - lost:
            del self._suspects[pid]

    def _replace(self, model: Model, lost: set[int]) -> None:
        """Scaling down kills the last workers in the list, even in the middle of a call.

        So a lost worker that precedes a healthy one stays listed, and one more worker is added.
        """
        name = path_of(model)
        is_lost = [worker["pid"] in lost for worker in model["workers"]]
        listed, padding = self._padding.get(name, (0, 0))
        # If the length has changed since the last replacement, a user has scaled the model.
        wanted = len(is_lost) - (padding if listed == len(is_lost) else 0)
        kept = max((index + 1 for index, gone in enumerate(is_lost) if not gone), default=0)
        padding = sum(is_lost[:kept])
        total = wanted + padding
        if kept == len(is_lost) == total:
            return
        self._process.log(
            f"tensorferry: TorchServe has lost a worker of {model['modelName']} "
            f"{model['modelVersion']} and would not restart it, so it is being replaced"
        )
        for pid in lost & self._alive.keys():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._alive[pid].kill()
        if kept < len(is_lost):
            self._management.set_workers(model, kept)
        self._padding[name] = total, padding
        self._scale_ups[name] = f"min_worker={total}&max_worker={max(total, model['maxWorkers'])}"
        self._scale_up()

    def _scale_up(self) -> None:
        for name, query in list(self._scale_ups.items()):
            with contextlib.suppress(Refused):  # the model has been removed
                self._management.request("PUT", f"{name}?{query}")
            del self._scale_ups[name]
