"""Finds the archives to serve, and checks that this Python environment has what they need."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tensorferry.engines.settings import effective_value
from tensorferry.errors import DecodeError, Error, add_note, printable, quoted
from tensorferry.files.mar import MANIFEST, ArchiveFacts, read_archive, unpack
from tensorferry.files.requirements import requirements_in, unmet

_HOW = "--install-requirements, or install_requirements=True"


def find_archives(
    places: Sequence[str | os.PathLike[str]], settings: Mapping[str, object] = {}
) -> list[ArchiveFacts]:
    """With no `places`, those that the setting `load_models` names, which may be none."""
    found: dict[tuple[str, str], ArchiveFacts] = {}
    for archive in _at(places) if places else _in_model_store(settings):
        other = found.setdefault((archive.name, archive.version), archive)
        if not other.path.samefile(archive.path):
            raise Error(
                f"{other.path} and {archive.path} are both {archive.name} {archive.version}; "
                "pack one of them with another name or version"
            )
    return list(found.values())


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


def _at(places: Iterable[str | os.PathLike[str]]) -> Iterator[ArchiveFacts]:
    for place in map(Path, places):
        paths = sorted(place.glob("*.mar")) if place.is_dir() else [place]
        if not paths:
            raise Error(f"{place} holds no .mar file; tensorferry pack makes one")
        yield from map(read_servable, paths)


def _in_model_store(settings: Mapping[str, object]) -> Iterator[ArchiveFacts]:
    if not (folder := effective_value(settings, "model_store")):
        raise Error(
            "there is nothing to serve; name a .mar file or a folder of them, "
            "or give the setting model_store"
        )
    if not (store := Path(folder)).is_dir():
        raise Error(f"expected the setting model_store to name a folder, got {quoted(folder)}")
    wanted = effective_value(settings, "load_models").strip()
    if wanted.lower() == "all":
        # TorchServe would load the last two kinds as well, so they are not skipped in silence.
        unpacked = (manifest.parents[1] for manifest in store.glob(f"*/{MANIFEST}"))
        for path in sorted([*store.glob("*.tar.gz"), *unpacked]):
            print(printable(f"warning: {path} is no .mar file, and is not served"), file=sys.stderr)
        yield from map(read_servable, sorted(store.glob("*.mar")))
    elif wanted != "standalone":
        for entry in filter(None, map(str.strip, wanted.split(","))):
            if "://" in entry:
                raise Error(f"setting load_models: download {quoted(entry)} to the model_store")
            name, _, file = entry.rpartition("=")
            archive = read_servable(store / file)
            yield archive._replace(name=name or archive.name)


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
