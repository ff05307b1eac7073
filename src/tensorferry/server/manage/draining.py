"""Waits for a worker's calls to finish before TorchServe ends it, as TorchServe does not wait.

A TensorHandler shows through a file lock when it is between calls. Any other handler is watched
through /proc, which only Linux has; on other systems, the wait lasts for the whole timeout.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from tensorferry.errors import Error
from tensorferry.hosts.direct.registry import REMOVING, Registry
from tensorferry.hosts.torchserve import gate

_POLL_S = 0.01
SETTLE_S = 0.25  # for messages in transit between the frontend and a worker
_FETCH_S = 5.0  # for clients to fetch the large replies that a worker holds
_NOTICE_S = 3.0  # for the frontend to notice that a worker was killed
_READING_A_UNIX_SOCKET = ("unix_stream_data_wait", "unix_stream_read_generic")


@contextlib.contextmanager
def direct_calls_finished(folders: Iterable[Path], why: str, deadline: float) -> Iterator[None]:
    """Wait for direct calls to finish, and refuse new ones until the block ends.

    Each of `folders` is the folder that one version's workers share.
    """
    registries = list(map(Registry, folders))
    with contextlib.ExitStack() as held:
        for registry in registries:
            with contextlib.suppress(OSError):  # the model has just been removed
                held.enter_context(registry.draining(why))
        _until(lambda: not any(any(registry.members()) for registry in registries), deadline)
        yield


@contextlib.contextmanager
def worker_paused(folder: Path | None, pid: int, deadline: float) -> Iterator[bool]:
    """Yields whether the worker's calls finished in time. A TensorHandler then stays paused."""
    if folder is None or not gate.has_gate(folder, pid):
        yield _until(lambda: _waits_for_frontend(pid), deadline)
        return
    registry = Registry(folder)
    with registry.draining(pid):
        has_left = _until(lambda: not any(registry.members(pid)), deadline)
        with contextlib.closing(gate.Pause(folder, pid)) as pause:
            yield _until(pause.has_begun, deadline) and has_left


@contextlib.contextmanager
def version_drained(
    folder: Path | None,
    describe: Callable[[], dict[str, Any]],
    probe: Callable[[float], None],
    deadline: float,
) -> Iterator[bool]:
    """Yields whether a version's calls finished in time. `probe` sends a call through its queue."""

    def is_queue_empty() -> bool:
        return not describe()["jobQueueStatus"]["pendingRequests"]

    # Calls may be waiting for a worker that is being restarted.
    has_finished = _until(lambda: is_queue_empty() or bool(_ready_pids(describe())), deadline)
    model = describe()
    if not (pids := _ready_pids(model)):
        yield has_finished
    elif folder is None or model["stateful"]:  # with sequence batching, a probe gets no answer
        # A request that waits for its batch to fill is neither in the queue nor with a worker.
        quiet = SETTLE_S + (model["maxBatchDelay"] / 1000 if model["batchSize"] > 1 else 0)
        yield _until(
            lambda: all(_is_idle(folder, pid) for pid in pids) and is_queue_empty(), deadline, quiet
        )
    else:
        # Once the probe is answered, all earlier calls have started.
        with contextlib.suppress(Error):
            probe(max(deadline - time.monotonic(), _POLL_S))
        time.sleep(SETTLE_S)
        with Registry(folder).draining(REMOVING):
            for pid in pids:
                with worker_paused(folder, pid, deadline):
                    pass
            fetched_by = min(deadline, time.monotonic() + _FETCH_S)
            _until(lambda: not any(folder.glob("held-*")), fetched_by)
            time.sleep(SETTLE_S)
            yield _until(is_queue_empty, deadline) and time.monotonic() < deadline


def kill_workers(describe: Callable[[], dict[str, Any]]) -> None:
    """The frontend fails the calls of a worker that dies, but leaves them hanging on removal."""
    pids = _ready_pids(describe())
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pid).kill()
    _until(lambda: not {*pids} & {*_ready_pids(describe())}, time.monotonic() + _NOTICE_S)


def _ready_pids(model: dict[str, Any]) -> list[int]:
    return [worker["pid"] for worker in model["workers"] if worker["status"] == "READY"]


def _is_idle(folder: Path | None, pid: int) -> bool:
    if folder is None or not gate.has_gate(folder, pid):
        return _waits_for_frontend(pid)
    with contextlib.closing(gate.Pause(folder, pid)) as pause:
        return pause.has_begun()


def _waits_for_frontend(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/wchan").read_text() in _READING_A_UNIX_SOCKET
    except OSError:
        return pid <= 0 or not psutil.pid_exists(pid)


def _until(condition: Callable[[], bool], deadline: float, lasting: float = 0) -> bool:
    """Wait until `condition` has been true for `lasting` seconds. False if the deadline passes."""
    since = None
    while True:
        now = time.monotonic()
        since = (since or now) if condition() else None
        if since is not None and now - since >= lasting:
            return True
        if now > deadline and since is None:
            return False
        time.sleep(_POLL_S)
