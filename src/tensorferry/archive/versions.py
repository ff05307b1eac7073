"""Several versions in one store: NAME.mar is the latest pack, and NAME@VERSION.mar the others."""

from __future__ import annotations

import contextlib
import fcntl
import os
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from tensorferry.archive.progress import say
from tensorferry.errors import Error, printable
from tensorferry.files.mar import ArchiveFacts, in_version_order, read_archive


def check_store(store: Path, name: str, version: str) -> None:
    """Refuse to go on if storing this version would lose a file other than its own NAME.mar."""
    if problem := _what_would_be_lost(store, name, version):
        raise Error(printable(f"{problem}, or replace that file with --force or force=True"))


def _what_would_be_lost(store: Path, name: str, version: str) -> str | None:
    target = store / f"{name}.mar"
    old = _read(target)
    if old is None and os.path.lexists(target):
        return f"{target} is not an archive that can be read. Move it away"
    if old and old.name != name:
        return f"{target} holds another model, {old.name}. Move it away"
    if earlier := _kept(store, name, version):
        return f"{earlier.path} already holds {name} {version}. Give another version"
    if old and _has_to_move(old, store, version):
        place = _kept_path(store, name, old.version)
        if os.path.lexists(place):
            return f"{target} has to be kept as {place}, which holds something else. Move it away"
    return None


def put_in_store(archive: Path, store: Path, *, force: bool, progress: bool) -> Path:
    """Move the archive into the store, and keep the old one if it is another version."""
    new = read_archive(archive)
    target = store / f"{new.name}.mar"
    with _locked(store):
        if not force:  # the store may have changed while the archive was made
            check_store(store, new.name, new.version)
        old = _read(target)
        if old and old.name == new.name and _has_to_move(old, store, new.version):
            kept = target.replace(_kept_path(store, old.name, old.version))
            if progress:
                say(f"note: version {old.version} is kept as {kept}")
        archive.replace(target)
        if earlier := _kept(store, new.name, new.version):  # a server refuses one version twice
            earlier.path.unlink()
        _warn_if_not_default(new._replace(path=target), store)
    return target


def _warn_if_not_default(new: ArchiveFacts, store: Path) -> None:
    others = filter(None, map(_read, store.glob(f"{new.name}@*.mar")))
    default = in_version_order([new, *(other for other in others if other.name == new.name)])[-1]
    if default is not new:
        say(
            f"warning: {store} also holds version {default.version}, which is higher, so serving "
            "that folder makes it the default"
        )


def _has_to_move(old: ArchiveFacts, store: Path, new_version: str) -> bool:
    """Whether NAME.mar holds another version, of which the store has no copy."""
    copy = _kept(store, old.name, old.version)
    return old.version != new_version and (copy is None or copy.checksum != old.checksum)


def _kept(store: Path, name: str, version: str) -> ArchiveFacts | None:
    """NAME@VERSION.mar, if it holds what its name says."""
    found = _read(_kept_path(store, name, version))
    return found if found and (found.name, found.version) == (name, version) else None


def _kept_path(store: Path, name: str, version: str) -> Path:
    """`pack` allows no @ in a name, so this cannot clash with another model's file."""
    return store / f"{name}@{urllib.parse.quote(version, '+')}.mar"


def _read(path: Path) -> ArchiveFacts | None:
    with contextlib.suppress(Error):
        return read_archive(path)
    return None


@contextlib.contextmanager
def _locked(store: Path) -> Iterator[None]:
    """Two packs that end together would otherwise each miss the other's archive."""
    descriptor = os.open(store, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
