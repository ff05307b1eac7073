"""What `tensorferry serve handler.py` serves in place of an archive."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_CLASS = re.compile(r"(?<=\.py):\w+$")


def file_of(given: str | Path) -> Path:
    """Without the class that may follow a .py file's name."""
    return Path(_CLASS.sub("", str(given)))


class HandlerFile:
    """`options` are the flags that `pack` has too. The archive is written in `folder`."""

    def __init__(self, handler: Path, options: Mapping[str, Any], folder: Path) -> None:
        self._handler = handler
        self._options = {"name": file_of(handler).stem, **options}
        self._archive = folder / file_of(handler).with_suffix(".mar").name

    def write(self) -> Path:
        from tensorferry.archive.draft import write_draft

        write_draft(self._archive, self._handler, **self._options)
        return self._archive

    def sources(self) -> Iterator[Path]:
        """Every file that goes into the archive."""
        options = self._options
        given = [self._handler, *options.get("examples", ()), *options.get("extra_files", ())]
        given += filter(None, map(options.get, ("model", "weights", "requirements", "config")))
        for place in map(file_of, given):
            yield from filter(Path.is_file, place.rglob("*")) if place.is_dir() else [place]
