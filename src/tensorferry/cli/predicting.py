"""Reads predict's files, sends them, and shows the answers in order. Imports torch."""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch

from tensorferry.cli.saving import Destination
from tensorferry.cli.showing import note, progress_bar, say, show_value
from tensorferry.client.blocking import Client
from tensorferry.client.route import FROM_OTHER_HANDLERS
from tensorferry.errors import Error, printable, quoted
from tensorferry.files.arguments import joined, named_spec
from tensorferry.files.requests import read_input, read_requests
from tensorferry.interop.bounds import within
from tensorferry.interop.casts import cast_tensors
from tensorferry.wire.signature import Signature


class _Pending(NamedTuple):
    """A request that awaits its answer, or a file that could not be read."""

    file: int
    label: str
    notes: list[str]
    target: Path | None = None
    error: Error | None = None


class Predictor:
    def __init__(
        self,
        client: Client,
        model: str,
        version: str | None,
        pick: str | None,
        destination: Destination | None,
        dtype: str | None,
    ) -> None:
        self._client, self._model, self._version = client, model, version
        self._pick, self._destination, self._dtype = pick, destination, dtype
        self._signature = self._ask_signature()
        self._pending: collections.deque[_Pending] = collections.deque()

    def send(self, files: list[Path], named: Mapping[str, Path]) -> None:
        """A single request's error is raised. With several, each is printed and the rest go on."""
        shared = {name: self._read_input(name, path) for name, path in named.items()}
        if files:
            requests = self._requests(files, shared)
        else:
            label = " ".join(f"{name}={path}" for name, path in named.items())
            self._pending.append(_Pending(0, label, [], self._target(0, None)))
            requests = iter([self._cast(shared)])
        count = failures = 0
        with progress_bar(len(files)) as show_progress:
            for entry, answer in self._answers(requests):
                count += 1
                counter = f"[{entry.file + 1}/{len(files)}] " if len(files) > 1 else ""
                try:
                    self._show(entry, answer, counter)
                except Error as error:
                    if count == 1 and len(files) <= 1 and not self._pending:
                        raise
                    failures += 1
                    click.echo(f"{counter}Error: {error}", file=sys.stderr)
                show_progress(entry.file + 1)
        if failures:
            raise Error(f"{failures:,} of {count:,} requests failed")

    def _ask_signature(self) -> Signature:
        try:
            return self._client.signature(self._model, version=self._version)
        except FROM_OTHER_HANDLERS:
            note(
                f"{quoted(self._model)} tells no signature, so numbers in text files are sent as "
                "float32, int64 or bool; if its handler takes files as they are, give --raw"
            )
            return Signature(takes_other_inputs=True)

    def _read_input(self, name: str, path: Path) -> Any:
        [value], notes, _ = read_input(path, name, named_spec(self._signature, name), self._dtype)
        for text in notes:
            note(f"{path}: {text}")
        return value

    def _requests(self, files: list[Path], shared: dict[str, Any]) -> Iterator[Any]:
        """Reads the files lazily, and adds an entry to `_pending` for each request."""
        others = {name: s for name, s in self._signature.inputs.items() if name not in shared}
        for index, path in enumerate(files):
            try:
                values, notes, _ = read_requests(path, others, self._dtype)
                records = [None] if len(values) == 1 else list(range(1, len(values) + 1))
                with within(printable(str(path))):
                    values = [self._cast(joined(value, others, shared)) for value in values]
                    targets = [self._target(index, record) for record in records]
            except Error as error:
                self._pending.append(_Pending(index, str(path), [], error=error))
                continue
            for record, target in zip(records, targets):
                label = f"{path}, record {record}" if record else str(path)
                self._pending.append(_Pending(index, label, notes, target))
            yield from values

    def _cast(self, request: Any) -> Any:
        return cast_tensors(request, getattr(torch, self._dtype)) if self._dtype else request

    def _target(self, file: int, record: int | None) -> Path | None:
        return self._destination.target(file, record) if self._destination else None

    def _answers(self, requests: Iterator[Any]) -> Iterator[tuple[_Pending, Any]]:
        answers = self._client.map(self._model, requests, version=self._version, return_errors=True)
        with contextlib.closing(answers):
            for answer in answers:
                while (entry := self._pending.popleft()).error:
                    yield entry, None
                yield entry, answer
        while self._pending:
            yield self._pending.popleft(), None

    def _show(self, entry: _Pending, answer: Any, counter: str) -> None:
        if entry.error:
            raise entry.error
        for text in entry.notes:
            note(f"{entry.label}: {text}")
        with within(printable(entry.label)):
            if isinstance(answer, Error):
                raise answer
            value = show_value(f"{counter}{entry.label}", answer, self._pick)
            if self._destination and entry.target:
                say(f"  {self._destination.save(value, entry.target, self._model)}")
