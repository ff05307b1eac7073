"""The archives that a user has named."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from tensorferry.errors import Error
from tensorferry.files.mar import ArchiveFacts, read_archive


def find_archives(places: Iterable[str | os.PathLike[str]]) -> list[ArchiveFacts]:
    found: dict[tuple[str, str], ArchiveFacts] = {}
    for place in map(Path, places):
        paths = sorted(place.glob("*.mar")) if place.is_dir() else [place]
        if not paths:
            raise Error(f"{place} holds no .mar file; tensorferry pack makes one")
        for archive in map(read_archive, paths):
            other = found.setdefault((archive.name, archive.version), archive)
            if not other.path.samefile(archive.path):
                raise Error(
                    f"{other.path} and {archive.path} are both {archive.name} {archive.version}; "
                    "give one another name or version"
                )
    if not found:
        raise Error("there is nothing to serve; name a .mar file, or a folder of them")
    return list(found.values())
