"""predict --raw: sends files unchanged, to a handler with formats of its own."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

import click

from tensorferry.cli.saving import Destination
from tensorferry.cli.showing import progress_bar, say, show_value
from tensorferry.client.blocking import Client
from tensorferry.errors import Error, printable
from tensorferry.files.disk import opened, read_whole
from tensorferry.interop.bounds import within
from tensorferry.protocol.failures import read_failure
from tensorferry.wire.decoder import decode
from tensorferry.wire.lookalikes import kind_by_magic, looks_like_message


class RawPredictor:
    """Does not ask for a signature, as such a handler would raise on that request."""

    def __init__(
        self,
        client: Client,
        model: str,
        version: str | None,
        pick: str | None,
        destination: Destination | None,
    ) -> None:
        self._client, self._model, self._version = client, model, version
        self._pick, self._destination = pick, destination

    def send(self, files: list[Path], named: Mapping[str, Path]) -> None:
        """Sends one at a time, as in such a handler one bad request fails its whole batch."""
        shared = {name: _read(path) for name, path in named.items()}
        if not files:
            self._ask(0, " ".join(f"{name}={path}" for name, path in named.items()), shared)
            return
        failures = 0
        with progress_bar(len(files)) as show_progress:
            for index, path in enumerate(files):
                counter = f"[{index + 1}/{len(files)}] " if len(files) > 1 else ""
                try:
                    self._ask(index, str(path), {"data": _read(path), **shared}, counter)
                except Error as error:
                    if len(files) == 1:
                        raise
                    failures += 1
                    click.echo(f"{counter}Error: {error}", file=sys.stderr)
                show_progress(index + 1)
        if failures:
            raise Error(f"{failures:,} of {len(files):,} requests failed")

    def _ask(self, index: int, label: str, fields: dict[str, bytes], counter: str = "") -> None:
        with within(printable(label)):
            reply = self._client.predict(
                self._model, fields=fields, version=self._version, raw=True
            )
            failure = read_failure(memoryview(reply))
            if failure and failure.request_id:  # an error from a TensorHandler, not an answer
                raise failure
            if looks_like_message(reply):
                self._show_message(index, counter + label, reply)
            else:
                self._show_other(index, counter + label, reply, is_alone=not counter)

    def _show_message(self, index: int, title: str, reply: bytes) -> None:
        """For a handler that reads its own format, but replies with `tensorferry.encode`."""
        value = show_value(title, decode(reply), self._pick)
        if to := self._destination:
            say(f"  {to.save(value, to.target(index, None), self._model)}")

    def _show_other(self, index: int, title: str, reply: bytes, *, is_alone: bool) -> None:
        to = self._destination
        if self._pick is not None or (to and to.is_format_given):
            raise Error(
                "the reply is not a tensorferry message, so it can only be shown or saved as it "
                "came; leave out --pick and --to"
            )
        if to:
            say(title, f"  {to.save_bytes(reply, to.target(index, None), 'as it came')}")
        elif is_alone and not sys.stdout.isatty():  # for the next program in a pipe
            click.echo(reply, nl=False)
        else:
            say(title, *(f"  {line}" for line in _lines(reply)))


def _read(path: Path) -> bytes:
    with opened(path) as file:
        return read_whole(file)


def _lines(reply: bytes) -> list[str]:
    text = reply.decode(errors="replace")
    if "\ufffd" not in text and "\0" not in text:
        return text.expandtabs().splitlines() or ["an empty reply"]
    kind = kind_by_magic(reply)
    return [f"{kind.noun if kind else 'binary data'}, {len(reply):,} bytes; save it with --output"]
