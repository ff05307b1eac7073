"""The setting `model_snapshot`, in which TorchServe lists its models and how each is served."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from tensorferry.errors import Error, quoted
from tensorferry.files.mar import DEFAULTED, ArchiveFacts

SETTING = "model_snapshot"

_EXAMPLE = '{"models": {"pose": {"1.0": {"marName": "pose.mar"}}}}'
_NUMBERS = (
    "minWorkers",
    "maxWorkers",
    "batchSize",
    "maxBatchDelay",
    "responseTimeout",
    "startupTimeout",
    "parallelLevel",
)


class Entry(NamedTuple):
    name: str
    version: str  # only a label: as on TorchServe, the archive's own version counts
    values: dict[str, Any]

    def __str__(self) -> str:
        return f"setting {SETTING}: {quoted(self.name)} {quoted(self.version)}"

    @property
    def file(self) -> str:
        if not isinstance(name := self.values.get("marName"), str) or not name:
            raise Error(f"{self} needs a marName, as in {_EXAMPLE}")
        return name

    def applied_to(self, archive: ArchiveFacts) -> ArchiveFacts:
        """A snapshot's values override the archive's own, unlike those in the setting `models`."""
        numbers = {key: self._number(key) for key in _NUMBERS if self.values.get(key) is not None}
        config = archive.config | numbers
        if "maxBatchDelay" in numbers:
            config.pop(DEFAULTED, None)
        is_default = str(self.values.get("defaultVersion")).lower() == "true"
        return archive._replace(name=self.name, config=config, is_default=is_default)

    def _number(self, key: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text := str(self.values[key])):
            raise Error(f"{self}: expected {key} to be a whole number, got {quoted(text)}")
        return int(text)


def entries_in(snapshot: str) -> list[Entry]:
    try:
        return [
            Entry(name, version, {**values})
            for name, versions in json.loads(snapshot)["models"].items()
            for version, values in versions.items()
        ]
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        cause = f" ({error})" if isinstance(error, ValueError) else ""
        raise Error(
            f"expected the setting {SETTING} to be JSON such as {_EXAMPLE}{cause}"
        ) from None
