"""Decides what a server starts with, from its archives, its flags and its state file."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorferry.engines import store
from tensorferry.engines.archives import Place, listed_models, read_servable
from tensorferry.engines.native.state.file import ModelState, State, StateFile, short
from tensorferry.engines.settings import effective_value
from tensorferry.errors import Error, printable
from tensorferry.files.mar import ArchiveFacts, in_version_order

_STEM = "tensorferry-state"


@dataclasses.dataclass
class ModelStart:
    archives: list[ArchiveFacts]  # the lowest version first
    default: str
    earlier_defaults: list[str]
    chosen: dict[str, dict[str, Any]]  # for each version, what overrides its archive
    sizes: dict[str, int]  # for versions that are deployed later


@dataclasses.dataclass
class Start:
    models: dict[str, ModelStart]
    path: Path | None  # of the state file, if the server keeps one
    state: State  # as it was read
    lines: list[str]  # for the operator

    @property
    def archives(self) -> list[ArchiveFacts]:
        return [archive for model in self.models.values() for archive in model.archives]

    @property
    def defaults(self) -> dict[str, str]:
        return {name: model.default for name, model in self.models.items()}


def usual_path(places: Sequence[Path], settings: Mapping[str, object]) -> Path:
    """Each list of archives has its own file, so that no server gets another's models."""
    if not places:
        folder = Path(effective_value(settings, "model_store"))
        wanted = effective_value(settings, "load_models").strip()
        return _named(folder, ["."] if wanted.lower() == "all" else re.split(r"\s*,\s*", wanted))
    given = list(map(Place.of, places))
    first = min(given, key=lambda place: os.path.abspath(place.path))  # noqa: PTH100
    folder = first.path if first.is_store else _folder_around(first.path)
    entries = [f"{name}={os.path.relpath(path, folder)}" for path, name in given]
    if any(place.is_store for place in given):
        entries += listed_models(settings) or []
    return _named(folder, [entry.removeprefix("=") for entry in entries])


def restore(
    found: Sequence[ArchiveFacts],
    path: Path | None,
    sizes: Mapping[str, int],
    default_versions: Mapping[str, object],
    settings: Mapping[str, str],
) -> Start:
    """`sizes` and `default_versions` are the flags, which win over the file."""
    asked = {name: str(version) for name, version in default_versions.items()}
    path = path and path.expanduser().resolve()
    state = StateFile(path).read() if path else {}
    restorers = {}
    for name in dict.fromkeys([*(archive.name for archive in found), *state]):
        own = [archive for archive in found if archive.name == name]
        restorers[name] = _Restorer(name, state.get(name, ModelState()), asked.get(name))
        restorers[name].gather(own, path and StateFile(path).copies)
    archives = [archive for each in restorers.values() for archive in each.archives.values()]
    store.default_versions(archives, asked, settings)  # which refuses a version that is not there
    models = {n: each.start(sizes, settings) for n, each in restorers.items() if each.archives}
    lines = [f"{name}: {note}" for name, each in restorers.items() for note in each.notes]
    if lines:
        lines = [f"Restored from {path}:", *(f"  {line}" for line in lines)]
    elif path and not path.exists():
        lines = list(_about_other_files(path, set(models)))
    return Start(models, path, state, list(map(printable, lines)))


class _Restorer:
    """For one model. `asked` is the default version that a flag names."""

    def __init__(self, name: str, kept: ModelState, asked: str | None) -> None:
        self._name = name
        self._kept = kept
        self._asked = asked
        self.notes: list[str] = []
        self.archives: dict[str, ArchiveFacts] = {}  # by version

    def gather(self, found: Sequence[ArchiveFacts], copies: Path | None) -> None:
        """Of two archives with the same version, the one from the earlier step is served."""
        removed = [archive for archive in found if short(archive.checksum) in self._kept.removed]
        self._add_found([archive for archive in found if archive not in removed])
        if copies:
            self._add_deployed(copies)
        self._add_moved(found)
        self._add_if_asked(removed)
        if self._kept.default and not self.archives:
            self.notes.append(
                f"warning: it is not served, as the archive of its default, {self._kept.default}, "
                "has gone, and it has no other"
            )

    def _add_found(self, found: Sequence[ArchiveFacts]) -> None:
        for archive in found:
            self.archives[archive.version] = archive
            is_new = short(archive.checksum) not in self._kept.seen
            if is_new and archive.version in self._kept.removed.values():
                self.notes.append(
                    f"warning: {archive.version} was removed, but is loaded again, as "
                    f"{archive.path} has other contents"
                )

    def _add_deployed(self, copies: Path) -> None:
        for version, kept in self._kept.versions.items():
            if not kept.archive:
                continue
            if found := self.archives.get(version):
                if short(found.checksum) != kept.checksum:
                    self.notes.append(f"{found.path} replaces the {version} that was deployed")
                continue
            try:
                archive = read_servable(copies / kept.archive)
                if (archive.version, short(archive.checksum)) != (version, kept.checksum):
                    raise Error(f"{archive.path} is another archive")
            except Error as error:
                self.notes.append(f"warning: {version} is missing, so deploy it again: {error}")
            else:
                self.archives[version] = archive._replace(name=self._name)
                self.notes.append(f"{version} is loaded, as it was deployed")

    def _add_moved(self, found: Sequence[ArchiveFacts]) -> None:
        """Versions that were loaded, and that `pack` has since moved to NAME@VERSION.mar."""
        if not set(self._kept.seen) - {short(each.checksum) for each in self.archives.values()}:
            return
        for archive in _kept_by_pack(found):
            if archive.version not in self.archives and short(archive.checksum) in self._kept.seen:
                self.archives[archive.version] = archive._replace(name=self._name)
                self.notes.append(f"{archive.version} is loaded from {archive.path}")

    def _add_if_asked(self, removed: Sequence[ArchiveFacts]) -> None:
        for archive in removed:
            if archive.version in self.archives:
                self.notes.append(f"the {archive.version} in {archive.path} stays removed")
            elif archive.version == self._asked:
                self.archives[archive.version] = archive
                self.notes.append(f"{archive.version} was removed, but is loaded, as you ask")
            else:
                self.notes.append(f"{archive.version} stays removed; deploy it to bring it back")

    def start(self, sizes: Mapping[str, int], settings: Mapping[str, str]) -> ModelStart:
        archives = in_version_order(self.archives.values())
        default, earlier = self._defaults(archives, settings)
        chosen = {archive.version: self._chosen(archive, sizes) for archive in archives}
        later = store.overridden(self._kept.sizes, sizes)
        return ModelStart(archives, default, earlier, chosen, later)

    def _defaults(
        self, archives: Sequence[ArchiveFacts], settings: Mapping[str, str]
    ) -> tuple[str, list[str]]:
        """The kept default competes only with archives that have come since it was chosen."""
        kept = self._kept
        past = [each for each in [*kept.earlier_defaults, kept.default] if each in self.archives]
        new = [archive for archive in archives if short(archive.checksum) not in kept.seen]
        rivals = [a for a in archives if not past or a in new or a.version == past[-1]]
        default = self._asked or store.default_versions(rivals, {}, settings)[self._name]
        if kept.default:
            self.notes.append(self._about_default(default))
        order = [archive.version for archive in archives]
        lower = itertools.takewhile(default.__ne__, order)
        unranked = [each for each in lower if self.archives[each] in rivals and each not in past]
        earlier = [*unranked, *past] if default in past else [*past, *unranked]
        return default, [each for each in earlier if each != default]

    def _about_default(self, default: str) -> str:
        kept = self._kept.default
        if default == kept:
            return f"the default is {default}"
        if self._asked:
            return f"the default is {default}, as you ask, and not {kept}"
        if kept not in self.archives:
            return f"warning: the default was {kept}, whose archive has gone; now it is {default}"
        return f"{default} is new, and takes over from {kept} as the default"

    def _chosen(self, archive: ArchiveFacts, sizes: Mapping[str, int]) -> dict[str, Any]:
        kept = self._kept.versions.get(archive.version)
        if kept is None or kept.checksum != short(archive.checksum):
            return dict(sizes)
        chosen = store.overridden(kept.chosen, sizes)
        if (before := _in_words(kept.chosen)) and _in_words(chosen) == before:
            self.notes.append(f"{archive.version} has {before}")
        elif before:
            now = _in_words(chosen)
            self.notes.append(f"{archive.version} had {before}, and with your flags has {now}")
        return chosen


def _kept_by_pack(found: Sequence[ArchiveFacts]) -> Iterator[ArchiveFacts]:
    for archive in found:
        for path in archive.path.parent.glob(f"{glob.escape(archive.path.stem)}@*.mar"):
            with contextlib.suppress(Error):
                yield read_servable(path)


def _in_words(chosen: Mapping[str, Any]) -> str:
    count = "-".join(str(chosen[key]) for key in ("workers", "max_workers") if key in chosen)
    parts = [f"{count} worker{'s' * (count != '1')}"] if count else []
    parts += [f"a batch size of {chosen['batch_size']}"] if "batch_size" in chosen else []
    return " and ".join(parts)


def _folder_around(archive: Path) -> Path:
    """An unpacked archive may be given as "." or "..", and must not get the file itself."""
    return archive.resolve().parent if archive.name in ("", "..") else archive.parent


def _named(folder: Path, entries: Sequence[str]) -> Path:
    entries = sorted(set(entries))
    if entries == ["."]:
        return folder / f"{_STEM}.json"
    digest = hashlib.sha256(ascii(entries).encode()).hexdigest()[:8]
    label = re.sub(r"[^A-Za-z0-9_]+", "-", Path(entries[0]).stem)[:40]
    return folder / f"{'-'.join(filter(None, [_STEM, label, digest]))}.json"


def _about_other_files(path: Path, names: set[str]) -> Iterator[str]:
    """An operator who has changed the list of archives should not lose a rollback unawares."""
    for other in sorted(path.parent.glob(f"{_STEM}*.json")):
        with contextlib.suppress(Error):
            if shared := sorted(names & set(StateFile(other).read())):
                yield (
                    f"Not restored: {other} has changes to {', '.join(shared)} from a server with "
                    "other archives. To use them, give that file as --state-file"
                )
