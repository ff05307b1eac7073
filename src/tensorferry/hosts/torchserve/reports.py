"""Each worker's recent load, for `tensorferry status`.

The report is a file, because a request through TorchServe would wait in the model's queue.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

THREADS_VARIABLE = "TENSORFERRY_THREADS_FILE"  # names a file that `serve` writes and workers read
RECENT_S = 60

# The histograms' upper bounds, in seconds. One more bucket has no bound.
BUCKETS = tuple(float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2, 5))[2:]


class Reporter:
    def __init__(self, folder: Path, facts: Mapping[str, Any]) -> None:
        self._path, self._facts = folder / f"report-{os.getpid()}.json", facts
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=RECENT_S)
        self._write()

    def add(
        self, errors: int, sizes: Mapping[int, int], seconds: Sequence[int], queue: Sequence[int]
    ) -> None:
        """Record the last second's calls.

        `sizes` counts them by batch size. `seconds` and `queue` are histograms of their total and
        queued time, with the bounds in `BUCKETS`.
        """
        ran, batched = sum(sizes.values()), sum(size * calls for size, calls in sizes.items())
        counts = {"errors": errors, "ran": ran, "batched": batched}
        self._recent.append({"at": time.time(), **counts, "seconds": seconds, "queue": queue})
        self._write()

    def _write(self) -> None:
        draft = self._path.with_suffix(".draft")
        with contextlib.suppress(OSError):  # a full disk must not stop the counters
            draft.write_text(json.dumps({**self._facts, "recent": list(self._recent)}))
            draft.replace(self._path)


def read_reports(folder: Path) -> dict[int, dict[str, Any]]:
    """Each worker's report by pid, including those of workers that have ended."""
    reports = {}
    for path in folder.glob("report-*.json"):
        with contextlib.suppress(FileNotFoundError):
            reports[int(path.stem.partition("-")[2])] = json.loads(path.read_bytes())
    return reports
