"""Finds the archives to serve, and checks that this Python environment has what they need."""

from __future__ import annotations

import importlib
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorferry.engines import snapshots
from tensorferry.engines.settings import effective_value
from tensorferry.errors import DecodeError, Error, add_note, printable, quoted
from tensorferry.files.mar import MANIFEST, ArchiveFacts, NoManifest, read_archive, unpack
from tensorferry.files.members import top_folder
from tensorferry.files.requirements import requirements_in, unmet

MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")

_HOW = "--install-requirements, or install_requirements=True"
_ENDINGS = (".mar", ".tar.gz", ".tgz")


class Place(NamedTuple):
    """An archive, or a store: a folder of them. `name` replaces the name of the model there."""

    path: Path
    name: str = ""

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> Place:
        """Reads NAME=PATH, unless a file has that whole name."""
        name, is_named, path = os.fspath(given).partition("=")
        if is_named and path and MODEL_NAME.fullmatch(name) and not os.path.lexists(given):
            return cls(Path(path), name)
        return cls(Path(given))

    @property
    def is_store(self) -> bool:
        return self.path.is_dir() and not (self.path / MANIFEST).exists()

    def paths(self) -> list[Path]:
        """Of the archives that are there now."""
        if not self.is_store:
            return [self.path]
        try:
            inside = sorted(path for path in self.path.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise Error(printable(f"cannot read {self.path}: {error.strerror}")) from None
        return list(filter(_may_be_archive, inside))

    def read(self, path: Path) -> ArchiveFacts:
        archive = read_servable(path)
        return archive._replace(name=self.name or archive.name)


def find_archives(
    places: Sequence[str | os.PathLike[str]], settings: Mapping[str, object] = {}
) -> list[ArchiveFacts]:
    """With no `places`, those that the settings name, which may be none."""
    given = list(map(Place.of, places))
    if snapshot := effective_value(settings, snapshots.SETTING):
        archives = _in_snapshot(snapshot, given, settings)
    elif (names := listed_models(settings)) is not None:
        archives = _in_load_models(names, given, settings)
    else:
        archives = _at(given) if given else _in_model_store(settings)
    found: dict[tuple[str, str], ArchiveFacts] = {}
    for archive in archives:
        other = found.setdefault((archive.name, archive.version), archive)
        is_unpacked_copy = other.checksum == archive.checksum and (
            other.path.suffix != archive.path.suffix
        )
        if not other.path.samefile(archive.path) and not is_unpacked_copy:
            raise Error(
                f"{other.path} and {archive.path} are both {archive.name} {archive.version}; "
                "pack one of them with another name or version, or serve it as NAME=ARCHIVE"
            )
    return list(found.values())


def listed_models(settings: Mapping[str, object]) -> list[str] | None:
    """The entries of `load_models`. None if it does not choose among a store's archives."""
    wanted = effective_value(settings, "load_models").strip()
    if wanted.lower() in ("", "all"):
        return None
    entries = [] if wanted == "standalone" else wanted.split(",")
    return list(filter(None, map(str.strip, entries)))


def workflow_store(places: Sequence[Place], settings: Mapping[str, object]) -> Path | None:
    """The store that holds workflows, as TorchServe looks for them beside the models."""
    named = effective_value(settings, "model_store")
    stores = [place.path for place in places if place.is_store] + ([Path(named)] if named else [])
    return next((store for store in stores if any(store.glob("*.war"))), None)


def read_servable(path: Path) -> ArchiveFacts:
    archive = read_archive(path)
    if "/" in archive.version:  # it would load, but no path of the API could refer to it
        raise Error(f"expected a version without a slash, got {quoted(archive.version)}")
    return archive


def check_python(archives: Iterable[ArchiveFacts]) -> None:
    """For TorchServe, the only engine that runs an archive's own copy of tensorferry."""
    for archive in archives:
        if problem := archive.needs and archive.needs.python_problem():
            raise Error(f"cannot serve {archive.path}: {problem}")


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


def prepare_environment(
    archives: Iterable[ArchiveFacts],
    settings: Mapping[str, object],
    *,
    install: bool,
    tell: Callable[[str], object] = _to_stderr,
) -> None:
    archives = list(archives)
    if not install and effective_value(settings, "install_py_dep_per_model").lower() == "true":
        return
    for archive in archives if install else ():
        if any(_problems(archive)):
            tell(printable(f"Installing the requirements of {archive.name} ..."))
            _install(archive)
    # Check only after all installs, as one archive's packages may replace another's.
    for archive in archives:
        problems, _ = _problems(archive)
        if not problems:
            continue
        advice = (
            "Archives that need different versions need separate environments"
            if install
            else f"Install them, or let tensorferry install them with {_HOW}"
        )
        text = printable(f"{archive.path} has unmet requirements: {'; '.join(problems)}. {advice}")
        # TorchServe ignores the requirements of an archive that `pack` did not make, so such a
        # model may run without them.
        if archive.needs and archive.needs.packed_with_torch:
            raise Error(text)
        tell(f"warning: {text}")


def _may_be_archive(path: Path) -> bool:
    if path.is_dir():
        return top_folder(path) is not None
    if path.suffix == ".model":  # an old name for a .mar, and also a tokenizer's
        return zipfile.is_zipfile(path)
    return path.name.endswith(_ENDINGS)


def _at(places: Iterable[Place]) -> Iterator[ArchiveFacts]:
    for place in places:
        archives = list(_all_in(place))
        if not archives:
            raise Error(
                f"{place.path} holds no .mar file or other archive; tensorferry pack makes one"
            )
        yield from archives


def _all_in(place: Place) -> Iterator[ArchiveFacts]:
    for path in place.paths():
        try:
            yield place.read(path)
        except NoManifest:
            if not place.is_store or path.suffix == ".mar":  # a .tar.gz may hold anything
                raise
            _to_stderr(printable(f"warning: {path} has no {MANIFEST}, and is not served"))


def _in_model_store(settings: Mapping[str, object]) -> Iterator[ArchiveFacts]:
    store = _model_store(settings)
    if effective_value(settings, "load_models").strip().lower() == "all":
        yield from _all_in(Place(store))


def _in_load_models(
    entries: Sequence[str], places: Sequence[Place], settings: Mapping[str, object]
) -> Iterator[ArchiveFacts]:
    """They choose from the stores among `places`. Archives alone replace them."""
    stores = [place.path for place in places if place.is_store]
    if not places:
        stores.append(_model_store(settings))
    for entry in entries if stores else ():
        if "://" in entry:
            raise Error(f"setting load_models: download {quoted(entry)} to the model_store")
        name, file = entry.split("=", 1) if "=" in entry else ("", entry)
        paths = [store / file for store in stores]
        path = next(filter(os.path.exists, paths), paths[0])
        yield Place(path, name).read(path)
    yield from _at(place for place in places if not place.is_store)


def _in_snapshot(
    snapshot: str, places: Sequence[Place], settings: Mapping[str, object]
) -> Iterator[ArchiveFacts]:
    """A store among `places` only says where its archives are. Any other place is served too."""
    stores = [place.path for place in places if place.is_store]
    if not places or effective_value(settings, "model_store"):
        stores.append(_model_store(settings))
    singles = [place for place in places if not place.is_store]
    used = set()
    for entry in snapshots.entries_in(snapshot):
        paths = [place.path for place in singles if place.path.name == entry.file]
        paths += [store / entry.file for store in stores]
        if (path := next(filter(os.path.exists, paths), None)) is None:
            where = ", ".join(map(str, [*(place.path for place in singles), *stores]))
            raise Error(
                printable(f"{entry} has the marName {quoted(entry.file)}, which is not in {where}")
            )
        used.add(Place(path))
        yield entry.applied_to(read_servable(path))
    yield from _at(place for place in singles if place not in used)


def _model_store(settings: Mapping[str, object]) -> Path:
    if not (folder := effective_value(settings, "model_store")):
        raise Error(
            "there is nothing to serve; name a .mar file or a folder of them, "
            "or give the setting model_store"
        )
    if not Path(folder).is_dir():
        raise Error(f"expected the setting model_store to name a folder, got {quoted(folder)}")
    return Path(folder)


def _problems(archive: ArchiveFacts) -> tuple[list[str], list[str]]:
    """Returns the unmet requirements, and the lines that only pip could check."""
    try:
        packages, unread = requirements_in(archive.requirements)
        return unmet(packages), unread
    except (DecodeError, ValueError, LookupError) as error:
        return [f"they cannot be checked ({error})"], []


def _install(archive: ArchiveFacts) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # The requirements may refer to wheels and other requirements files in the archive.
        names = [n for n in archive.files if n.endswith((".txt", ".whl", ".tar.gz", ".zip"))]
        unpack(archive, Path(folder), names)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".txt") as listed:
            listed.write(archive.requirements)
            listed.flush()
            command = [sys.executable, "-m", "pip", "install", "--no-input", "-r", listed.name]
            run = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace"
            )
    importlib.invalidate_caches()
    if run.returncode:
        lines = run.stderr.strip().splitlines()
        cause = " ".join([line for line in lines if line.startswith("ERROR")] or lines[-1:])
        error = Error(printable(f"pip did not install the requirements of {archive.path}: {cause}"))
        add_note(error, (run.stdout + run.stderr)[-8000:])
        raise error
