"""Remembers what made each answer to a folder's files, so that a later run skips only right ones.

Each folder of answers has a hidden record. Its first line has the source and the settings, and each
later line a saved answer, with the state of its inputs before they were read.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorferry.cli.folders import Source, name_of
from tensorferry.cli.saving import replace_file
from tensorferry.errors import Error, printable

_RECORD = ".tensorferry-answers"


class Answered:
    """Make it before any input is read. Raises if a folder holds files that this run would not."""

    def __init__(
        self,
        output: Path,
        sources: Sequence[Source],
        named: Mapping[str, Path],
        settings: Mapping[str, Any],
        *,
        overwrite: bool,
    ) -> None:
        shared = {name: os.path.realpath(path) for name, path in named.items()}
        records = {
            folder: _Record(
                output / name_of(folder),
                {"folder": os.path.realpath(folder), **settings, "INPUT=FILE": shared},
            )
            for folder in dict.fromkeys(source.folder for source in sources)
            if folder
        }
        self._records = list(records.values())
        if not overwrite:
            for record in self._records:
                record.read()
        states = [_state_of(named[name]) for name in sorted(named)]
        self._inputs = {
            index: (records[folder], [str(name), _state_of(path), *states])
            for index, (path, name, folder) in enumerate(sources)
            if folder
        }

    def start(self) -> None:
        """With --overwrite this forgets the old answers, as the run may not replace them all."""
        for record in self._records:
            record.write()

    def has(self, file: int, target: Path) -> bool:
        """Whether `target` answers the input file at that index, as that file now is."""
        if file not in self._inputs:
            return False
        record, inputs = self._inputs[file]
        return record.inputs_of(target) == inputs and target.is_file()

    def add(self, file: int, target: Path) -> None:
        if file in self._inputs:
            record, inputs = self._inputs[file]
            record.add(target, inputs)


class _Record:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder = folder
        self._path = folder / _RECORD
        self._settings = settings
        self._inputs: dict[str, Any] = {}  # by the answer's name

    def read(self) -> None:
        with self._errors():
            if not any(self._folder.glob("[!.]*")):
                return
            lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        entries = list(filter(None, map(_parsed, lines)))
        if not entries or entries[0].keys() != self._settings.keys():
            raise self._refusal("files that predict has no record of")
        for name, value in self._settings.items():
            if (earlier := entries[0][name]) != value:
                raise self._refusal(f"answers for {name} {_shown(earlier)}, not {_shown(value)}")
        for entry in entries[1:]:
            self._inputs |= entry

    def write(self) -> None:
        entries = [self._settings, *({name: inputs} for name, inputs in self._inputs.items())]
        with self._errors():
            self._folder.mkdir(parents=True, exist_ok=True)
        replace_file(self._path, b"".join(map(_line, entries)))

    def inputs_of(self, target: Path) -> Any:
        return self._inputs.get(self._name(target))

    def add(self, target: Path, inputs: list[Any]) -> None:
        with self._errors(), self._path.open("ab") as file:
            file.write(_line({self._name(target): inputs}))

    def _name(self, target: Path) -> str:
        return os.path.relpath(target, self._folder)

    def _refusal(self, what: str) -> Error:
        advice = "give another --output, or --overwrite to replace them"
        return Error(printable(f"{self._folder} holds {what}; {advice}"))

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Error(printable(f"cannot use {self._path}: {error.strerror}")) from None


def _state_of(path: Path) -> list[int] | None:
    """A copy can keep a file's size and mtime, but not its ctime."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _line(entry: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(entry)}\n".encode()


def _parsed(line: bytes) -> dict[str, Any]:
    """A run that was cut may have left half a line."""
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return entry if isinstance(entry, dict) else {}


def _shown(setting: Any) -> str:
    return json.dumps(setting, ensure_ascii=False) if setting else "(none)"
