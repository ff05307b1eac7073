"""Finds the files in the folders that `predict` is given."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorferry.errors import Error, printable

_LEFT_BY_SYSTEMS = ("thumbs.db", "desktop.ini", "__macosx")


class Source(NamedTuple):
    """An input file. One from a folder has a `name`: its path, from the folder's own name on."""

    path: Path
    name: Path | None = None
    folder: Path | None = None


def sources_in(paths: Sequence[Path], output: str | None) -> list[Source]:
    """Each folder is replaced by its files. Answers, under `output`, are never inputs."""
    sources = []
    folders: dict[str, Path] = {}
    for path in paths:
        if not os.path.isdir(path):  # noqa: PTH112
            sources.append(Source(path))
            continue
        name = name_of(path)
        skipped = set()
        if output is not None:
            _check_apart(path, Path(output), name, folders.get(name.casefold()))
            skipped = {os.path.realpath(output), os.path.realpath(Path(output, name))}
        folders[name.casefold()] = path
        files = list(_files_under(path, skipped))
        if not files:
            raise Error(f"expected files in the folder {printable(str(path))}, got none")
        sources += [Source(file, name / file.relative_to(path), path) for file in files]
    return sources


def name_of(folder: Path) -> str:
    """Its answers go to a folder of this name, under --output."""
    return os.path.basename(os.path.abspath(folder))  # noqa: PTH100, PTH119


def _check_apart(folder: Path, output: Path, name: str, namesake: Path | None) -> None:
    shown = printable(str(folder))
    if namesake:
        raise Error(
            f"the answers for {printable(str(namesake))} and {shown} would both go to "
            f"{printable(str(output / name))}; give each folder its own --output"
        )
    if os.path.realpath(folder) in map(os.path.realpath, (output, output / name)):
        raise Error(f"the answers would lie among the inputs in {shown}; give another --output")


def _files_under(folder: Path, skipped: set[str]) -> Iterator[Path]:
    """What cannot be read, such as a broken link, is given too, so that it fails in the open."""
    real = os.path.realpath(folder)
    if real in skipped:
        return
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        yield folder
        return
    for path in paths:
        if path.name.startswith(".") or path.name.lower() in _LEFT_BY_SYSTEMS:
            continue
        if os.path.isdir(path):  # noqa: PTH112
            yield from _files_under(path, skipped | {real})  # a link may lead back here
        elif os.path.isfile(path) or not os.path.exists(path):  # noqa: PTH110, PTH113
            yield path
