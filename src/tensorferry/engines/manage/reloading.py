"""`serve --reload`: deploys a model again when its files change."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tensorferry.engines import store
from tensorferry.engines.archives import Place, read_servable
from tensorferry.engines.manage.control import DRAIN_S, Control, managing
from tensorferry.errors import Error, printable
from tensorferry.files.mar import ArchiveFacts

Stamps = dict[Path, tuple[int, int, int]]


class Watcher:
    """Create one before the files are first read, so that no change is missed."""

    def __init__(self, files: Callable[[], Iterable[Path]]) -> None:
        self._files = files
        self.handled = self._last_seen = self._stamps()

    def poll(self) -> set[Path]:
        """The files that have changed or gone, once all are the same in two polls in a row."""
        before, self._last_seen = self._last_seen, self._stamps()
        if self._last_seen != before:
            return set()
        changed = {path for path, _ in before.items() ^ self.handled.items()}
        self.handled = before
        return changed

    def has_changed(self, path: Path | None = None) -> bool:
        """Whether that file, or any, has changed since the last poll that reported changes."""
        now = self._stamps()
        return now.get(path) != self.handled[path] if path else now != self.handled

    def _stamps(self) -> Stamps:
        stamps = {}
        for path in self._files():
            with contextlib.suppress(OSError):
                stamps[path] = _stamp(path)
        return stamps


class HandlerReloader:
    """For one model, whose archive `write` makes from `sources`."""

    def __init__(
        self,
        sources: Callable[[], Iterable[Path]],
        write: Callable[[], Path],
        tell: Callable[[str], object],
        *,
        install: bool,
    ) -> None:
        self._watcher = Watcher(sources)
        self._write = write
        self._tell = tell
        self._install = install

    def poll(self, folder: Path) -> None:
        if not self._watcher.poll():
            return
        try:
            archive = read_servable(self._write())
            with managing(folder) as control:
                control.reload(archive, self._watcher.has_changed, self._install)
        except Error as error:
            self._tell(f"Not reloaded, but the last good one goes on serving: {error}")
        else:
            self._tell(f"Reloaded {archive.name}")


class StoreReloader:
    """For archives, and folders of them."""

    def __init__(
        self,
        places: Sequence[Path],
        defaults: Mapping[str, str],
        tell: Callable[[str], object],
        *,
        install: bool,
    ) -> None:
        self._places = list(map(Place.of, places))
        self._defaults = defaults
        self._install = install
        self._tell = tell
        self._watcher = Watcher(lambda: (path for _, path in self._archives()))
        self._served: set[tuple[str, str]] = set()  # the versions that came from these places

    def start(self, archives: Sequence[ArchiveFacts]) -> None:
        self._served = {(archive.name, archive.version) for archive in archives}

    def poll(self, folder: Path) -> None:
        if not (changed := self._watcher.poll()):
            return
        stamps = self._watcher.handled
        found = {}
        pairs = [(place, path) for place, path in self._archives() if path in stamps]
        for place, path in sorted(pairs, key=lambda pair: stamps[pair[1]]):  # the newest one wins
            try:
                archive = place.read(path)
                found[archive.name, archive.version] = archive
            except Error as error:
                if path in changed:
                    self._tell(f"Not reloaded: {error}")
        for name in sorted({a.name for a in found.values() if a.path in changed}):
            try:
                with managing(folder, self._tell) as control:
                    archives = [archive for archive in found.values() if archive.name == name]
                    self._reload_model(control, archives, changed)
            except Error as error:
                self._tell(f"Not reloaded, but {printable(name)} goes on serving: {error}")

    def _reload_model(
        self, control: Control, archives: list[ArchiveFacts], changed: set[Path]
    ) -> None:
        name = archives[0].name
        versions = {archive.version for archive in archives}
        new = [a for a in archives if a.path in changed and not control.is_loaded(a)]
        if not new:
            return
        for archive in new:
            control.reload(
                archive, functools.partial(self._watcher.has_changed, archive.path), self._install
            )
            self._served.add((name, archive.version))
        loaded = control.versions(name)
        asked = {name: self._defaults[name]} if self._defaults.get(name) in versions else {}
        usable = [archive for archive in archives if archive.version in loaded]
        default = store.default_versions(usable, asked, control.info.settings)[name]
        control.make_default(name, default)
        for version in loaded:
            if (name, version) in self._served and version not in versions:
                control.remove(name, version, DRAIN_S)
        self._tell(f"Reloaded {printable(name)}; its default version is {printable(default)}")

    def _archives(self) -> Iterator[tuple[Place, Path]]:
        for place in self._places:
            with contextlib.suppress(Error):
                yield from ((place, path) for path in place.paths())


def _stamp(path: Path) -> tuple[int, int, int]:
    """An unpacked archive changes with any file in it."""
    statuses = [each.stat() for each in [path, *(path.rglob("*") if path.is_dir() else ())]]
    changed = max(status.st_mtime_ns for status in statuses)
    return changed, sum(status.st_size for status in statuses), statuses[0].st_ino
