"""Waits for a running server's new workers to load, and reports why if one fails."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from pathlib import Path

from tensorferry.errors import Error, Timeout, add_note
from tensorferry.server.logs import LOG_SETTLE_S, load_failure, note_in, saved_errors
from tensorferry.server.manage.api import Management

_POLL_S = 0.1
_WORKER_ID = re.compile(r"\S+ \w+ +W-(\d+)-")


class NewWorkers:
    """Create one just before the workers start, as it reads the server's log from that point."""

    def __init__(self, api: Management, folder: Path, log: Path, name: str, version: str) -> None:
        self._api, self._folder, self._log = api, folder, log
        self._name, self._version = name, version
        self._read_to = log.stat().st_size if log.exists() else 0
        self._lines: list[tuple[str, str]] = []  # each with its worker's id
        # A worker keeps its id when it restarts, so its old error could be taken for a new one.
        for path in saved_errors(folder).values():
            path.unlink()
        model = api.find(name, version)
        self._old = {worker["id"] for worker in model["workers"]} if model else set()

    def wait(
        self,
        timeout: float | None,
        tell: Callable[[str], object],
        shown_as: str | None = None,
        is_outdated: Callable[[], bool] = lambda: False,
    ) -> None:
        """Wait until all of the version's workers are ready. `tell` gets the first one's notes."""
        deadline, pids = time.monotonic() + (timeout or math.inf), dict[str, int]()
        which = f'model "{self._name}" (version {shown_as or self._version})'
        while True:
            workers = self._api.describe(self._name, self._version)["workers"]
            new = [worker["id"] for worker in workers if worker["id"] not in self._old]
            if all(worker["status"] == "READY" for worker in workers):
                for note in filter(None, map(note_in, self._lines_of(new[:1]))):
                    if note.text != "ready":
                        tell(f"{self._name}: {note.text}")
                return
            loading = [w for w in workers if w["status"] != "READY" and w["pid"] > 0]
            has_restarted = any(pids.setdefault(w["id"], w["pid"]) != w["pid"] for w in loading)
            if has_restarted or load_failure(self._lines_of(new), self._folder):
                time.sleep(LOG_SETTLE_S)
                lines = self._lines_of([*new, *(worker["id"] for worker in loading)])
                unknown = f"{which} failed to load; the server's log says why"
                cause = load_failure(lines, self._folder) or unknown
                error = Error(
                    cause.replace(f'model "{self._name}" (version {self._version})', which)
                )
                add_note(error, "\n".join(["The end of its workers' log:", *lines[-80:]]))
                raise error
            if time.monotonic() > deadline:
                raise Timeout(f"{which} was not ready within {timeout:g} s")
            if is_outdated():
                raise Error(f"the archive of {which} changed again while it was loading")
            time.sleep(_POLL_S)

    def _lines_of(self, ids: list[str]) -> list[str]:
        if self._log.exists():
            with self._log.open("rb") as log:
                has_rotated = log.seek(0, 2) < self._read_to
                start = log.seek(0 if has_rotated else self._read_to)
                whole = log.read().rpartition(b"\n")
            self._read_to = start + len(whole[0]) + len(whole[1])
            for line in whole[0].decode(errors="replace").split("\n"):
                if found := _WORKER_ID.match(line):
                    self._lines.append((found[1], line))
        return [line for worker, line in self._lines if worker in ids]
