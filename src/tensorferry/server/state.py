"""The state that `serve` shares with the commands that change its server, as a JSON file."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_STATE_FILE = "state.json"
THREADS_FILE = "threads"
EVERY_MODEL = ""


@dataclasses.dataclass
class State:
    settings: dict[str, str]
    owner: int  # the pid of the process that started the server
    python: str  # the environment that the workers run in
    log: str
    cores: int | None  # to divide among the workers; None if the user has set OMP_NUM_THREADS
    # By model name, or EVERY_MODEL: the workers and the batch size that the user has chosen.
    choices: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    # By model name: the versions that `rollback` returns to, the most recent last.
    history: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # By folder in the store: the archive that it came from, and whether it is a stand-in (see
    # manage/control.py).
    sources: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    # Only for a server on Ray: the archives' paths by name and version, where "" is the default.
    on_ray: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    started: float = dataclasses.field(default_factory=time.time)

    @classmethod
    def read(cls, folder: Path) -> State:
        return cls(**json.loads((folder / _STATE_FILE).read_bytes()))

    def write(self, folder: Path) -> None:
        _replace(folder / _STATE_FILE, json.dumps(dataclasses.asdict(self)))

    def chosen_for(self, name: str) -> dict[str, int]:
        return self.choices.get(EVERY_MODEL, {}) | self.choices.get(name, {})

    def is_stand_in(self, model: Mapping[str, Any]) -> bool:
        return bool(self.sources.get(model["modelUrl"], {}).get("stands_in"))

    def share_threads(self, folder: Path, workers: int) -> int | None:
        """Divide the cores among the workers, or each would start a thread for every core."""
        if self.cores is None:
            return None
        threads = max(1, self.cores // max(workers, 1))
        _replace(folder / THREADS_FILE, str(threads))
        return threads


@contextlib.contextmanager
def locked(folder: Path, on_wait: Callable[[], object]) -> Iterator[None]:
    """Allows one change to the server at a time, across threads and processes."""
    with (folder / "lock").open("wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:  # a child that was forked meanwhile would keep the lock
            fcntl.flock(file, fcntl.LOCK_UN)


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    draft.write_text(text)
    draft.replace(path)
