"""Everything that a report says. It is filled in step by step, so Ctrl-C loses nothing."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from tensorferry.bench import choice
from tensorferry.bench.options import Options
from tensorferry.bench.requests.workload import Workload
from tensorferry.bench.results import Result


def _load_average() -> float:
    try:
        return os.getloadavg()[0]
    except (AttributeError, OSError):  # as on Windows
        return 0.0


@dataclass
class Report:
    options: Options
    model: str
    version: str | None
    address: str | None = None  # None if bench started the server
    is_local: bool = False
    workload: Workload | None = None
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    was_interrupted: bool = False
    load_average: float = field(default_factory=_load_average)  # before bench adds its own load

    @property
    def best(self) -> Result | None:
        return None if self.options.p99 is None else choice.best(self.results, self.options.p99)

    @property
    def has_failed(self) -> bool:
        if self.options.p99 is not None:
            return self.best is None
        return not all(result.calls for result in self.results)
