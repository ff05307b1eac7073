"""Several versions in one store: NAME.mar is the latest pack, and NAME@VERSION.mar the others."""

from __future__ import annotations

import contextlib
import urllib.parse
from pathlib import Path

from tensorferry.archive.progress import say
from tensorferry.errors import Error
from tensorferry.files.mar import ArchiveFacts, read_archive, version_order


def put_in_store(archive: Path, store: Path, *, progress: bool) -> Path:
    """Move the archive into the store, and keep the old one if it is another numbered version.

    Versions such as commit hashes have no order, so an archive with one is simply replaced.
    """
    new, target = read_archive(archive), store / archive.name
    old = _read(target)
    is_other_version = old and old.name == new.name and old.version != new.version
    if old and is_other_version and _is_numbered(old) and _is_numbered(new):
        kept = target.replace(_path_of(old, store))
        if progress:
            say(f"note: version {old.version} is kept as {kept}")
    archive.replace(target)
    _path_of(new, store).unlink(missing_ok=True)
    others = filter(None, map(_read, store.glob(f"{new.name}@*.mar")))
    highest = max([new.version, *(other.version for other in others)], key=version_order)
    if highest != new.version:
        say(
            f"warning: {store} also holds version {highest}, which is higher, so serving that "
            "folder makes it the default"
        )
    return target


def _is_numbered(archive: ArchiveFacts) -> bool:
    return bool(version_order(archive.version)[0])


def _path_of(archive: ArchiveFacts, store: Path) -> Path:
    """`pack` allows no @ in a name, so this cannot clash with another model's file."""
    return store / f"{archive.name}@{urllib.parse.quote(archive.version, '+')}.mar"


def _read(path: Path) -> ArchiveFacts | None:
    with contextlib.suppress(Error):
        return read_archive(path)
    return None
