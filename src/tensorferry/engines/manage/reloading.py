"""`serve --reload`: deploys each archive again when its file changes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tensorferry.engines import store
from tensorferry.engines.archives import read_servable
from tensorferry.engines.manage.control import DRAIN_S, Control, managing
from tensorferry.errors import Error, printable
from tensorferry.files.mar import ArchiveFacts

Stamps = dict[Path, tuple[int, int, int]]


class Reloader:
    """Create one before the archives are first read, so that no change is missed."""

    def __init__(
        self,
        places: Sequence[Path],
        defaults: Mapping[str, str],
        tell: Callable[[str], object],
        *,
        install: bool,
    ) -> None:
        self._places = places
        self._defaults = defaults
        self._install = install
        self._tell = tell
        self._handled = self._last_seen = self._stamps()
        self._served: set[tuple[str, str]] = set()  # the versions that came from these places

    def start(self, archives: Sequence[ArchiveFacts]) -> None:
        self._served = {(archive.name, archive.version) for archive in archives}

    def poll(self, folder: Path) -> None:
        """Reload the files that have changed, once they are the same in two polls in a row."""
        before, self._last_seen = self._last_seen, self._stamps()
        if self._last_seen != before or before == self._handled:
            return
        changed = {path for path, stamp in before.items() if self._handled.get(path) != stamp}
        self._handled = before
        found = {}
        for path in sorted(before, key=before.__getitem__):  # the newest of a version wins
            try:
                archive = read_servable(path)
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
                archive, functools.partial(self._has_changed, archive.path), self._install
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

    def _has_changed(self, path: Path) -> bool:
        return self._stamps().get(path) != self._handled[path]

    def _stamps(self) -> Stamps:
        stamps = {}
        for place in self._places:
            for path in place.glob("*.mar") if place.is_dir() else [place]:
                with contextlib.suppress(OSError):
                    status = path.stat()
                    stamps[path] = status.st_mtime_ns, status.st_size, status.st_ino
        return stamps
