"""tensorferry predict"""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from tensorferry.cli.folders import sources_in
from tensorferry.cli.inspect import table
from tensorferry.cli.options import (
    client_arguments,
    connection_options,
    dtype_option,
    pick_option,
    version_option,
)
from tensorferry.cli.resuming import Answered
from tensorferry.cli.saving import ENDINGS, Destination
from tensorferry.errors import DecodeError, Error, InferenceError, InvalidInput, printable, quoted
from tensorferry.interop.bounds import within
from tensorferry.wire.lookalikes import kind_by_magic, looks_like_message

if TYPE_CHECKING:
    from tensorferry.client.blocking import Client
    from tensorferry.files.request_files import RequestFiles
    from tensorferry.wire.signature import Signature


@click.command()
@click.argument("name")
@click.argument("words", metavar="[INPUT=]FILE...", nargs=-1, required=True)
@click.option(
    "--output",
    metavar="PATH",
    help="Save the answer to this file, or several answers in this folder.",
)
@click.option(
    "--to",
    type=click.Choice(list(ENDINGS), case_sensitive=False),
    help="The format to save in, if --output's name does not show it.  [default: safetensors]",
)
@click.option(
    "--overwrite", is_flag=True, help="Send all of a folder's files, and replace what is saved."
)
@pick_option
@dtype_option
@version_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=30,
    show_default=True,
    help="In seconds, for each request.",
)
@connection_options
@click.option(
    "--raw", is_flag=True, help="Send files as they are, to a handler with formats of its own."
)
@click.option(
    "--session", is_flag=True, help="Send the files in order in one session, to a model with state."
)
def predict(
    name: str,
    words: tuple[str, ...],
    output: str | None,
    to: str | None,
    overwrite: bool,
    pick: str | None,
    dtype: str | None,
    version: str | None,
    timeout: float,
    raw: bool,
    session: bool,
    **connection: Any,
) -> None:
    """Send files to the model NAME, and show or save its answers.

    Each FILE is a request, in any format that inspect reads. INPUT=FILE gives one input by name;
    several of these make one request, or go with each FILE. Numbers in JSON and CSV take the
    model's dtypes, and other files keep theirs unless --dtype is given. A model that takes bytes
    or text gets the file itself. A tensor file or a JSON object may hold inputs by name, so to send
    one of those unparsed, give it as INPUT=FILE. An input that takes a list gets the file as one
    item; for several, write a JSON list. Unnamed arrays in an .npz fill the inputs in order.

    A FILE may be a folder, which stands for all the files under it but hidden ones. Those that
    already have an answer in --output are skipped, so the same command finishes a run that was cut.
    After a new version of the model has become the default, give --overwrite.

    The output's format comes from its name: .safetensors, .npy, .npz, .pt, .pb, .json, or .png to
    draw an image or heatmaps. It is a folder if there are several FILEs, or if it ends in /. The
    answer to a.csv is then named like a.npy, or a-2.npy if an input or another answer has that
    name.

    A .png shows uint8 as it is, other dtypes with 3 channels in color, and the rest as a grid of
    heatmaps on one scale. NaN and infinity are cyan.

    With --raw, for a handler that is not a TensorHandler, each FILE is sent unchanged as the field
    "data", and INPUT=FILE as the field INPUT. A .json FILE reaches the handler parsed, as "body",
    as it would over HTTP. The reply is printed or saved unchanged.
    """
    from tensorferry.files.arguments import split_words

    try:
        files, named = split_words(words)
    except InvalidInput as error:
        raise click.UsageError(str(error)) from None
    arguments = client_arguments(**connection)
    if to and output is None:
        raise click.UsageError("--to is the format for --output; give that too")
    if raw and dtype:
        raise click.UsageError("--raw sends files as they are, so it takes no --dtype")
    if raw and files and "data" in named:
        raise click.UsageError("--raw sends each FILE as the field data, so leave out data=")
    if overwrite and output is None:
        raise click.UsageError("--overwrite is for the answers in --output; give that too")
    if raw and session:
        raise click.UsageError("only a TensorHandler has sessions, so --session takes no --raw")
    sources = sources_in(files, output)
    if session and output and not overwrite and any(source.folder for source in sources):
        raise click.UsageError("a session cannot skip a folder's answered files; give --overwrite")
    files = [source.path for source in sources]
    destination = None
    answered = None
    if output is not None:
        destination = Destination(output, to, sources, list(named.values()), raw=raw)
        settings = {
            "model": name,
            "--version": version,
            "--address": arguments["address"],
            "--pick": pick,
            "--dtype": dtype,
            "--raw": raw,
        }
        answered = Answered(Path(output), sources, named, settings, overwrite=overwrite)
    from tensorferry.client.blocking import Client
    from tensorferry.files.request_files import RequestFiles

    with Client(**arguments, timeout=timeout) as client:
        # A handler with formats of its own would raise if asked for a signature.
        signature = None if raw else _signature(client, name, version)
        reader = RequestFiles(named, signature, dtype, _note)
        if answered:
            answered.start()
        predictor = _Predictor(client, name, version, raw, session, pick, destination, answered)
        predictor.send(reader, files, named)


def _signature(client: Client, model: str, version: str | None) -> Signature:
    from tensorferry.wire.signature import Signature

    try:
        return client.signature(model, version=version)
    except (DecodeError, InferenceError, InvalidInput):
        _note(
            f"{quoted(model)} tells no signature, so numbers in text files are sent as "
            "float32, int64 or bool; if its handler takes files as they are, give --raw"
        )
        return Signature(takes_other_inputs=True)


class _Pending(NamedTuple):
    """A request that awaits its answer, or a file that could not be read."""

    file: int
    label: str
    target: Path | None = None
    error: Error | None = None


@dataclass
class _Predictor:
    """Sends the requests, and shows and saves their answers in order."""

    client: Client
    model: str
    version: str | None
    raw: bool
    in_session: bool
    pick: str | None
    destination: Destination | None
    answered: Answered | None
    pending: collections.deque[_Pending] = field(default_factory=collections.deque)
    skipped: int = 0  # requests whose answers an earlier run saved

    def send(self, reader: RequestFiles, files: list[Path], named: dict[str, Path]) -> None:
        """A single request's error is raised. With several, each is printed and the rest go on."""
        count = 0
        failures = 0
        with _progress_bar(len(files)) as show_progress:
            for entry, answer in self._answers(self._requests(reader, files, named)):
                count += 1
                counter = f"[{entry.file + 1}/{len(files)}] " if len(files) > 1 else ""
                try:
                    self._show(entry, answer, counter)
                    if self.answered and entry.target:
                        self.answered.add(entry.file, entry.target)
                except Error as error:
                    if count == 1 and len(files) <= 1 and not self.pending and not self.skipped:
                        raise
                    failures += 1
                    click.echo(f"{counter}Error: {error}", file=sys.stderr)
                show_progress(entry.file + 1)
        if self.skipped:
            # No reply says which version made it.
            by = "" if self.version else ", by the version that was the default then"
            _note(f"skipped {self.skipped:,} already answered{by}; --overwrite sends them again")
        if failures:
            raise Error(f"{failures:,} of {count:,} requests failed")

    def _requests(
        self, reader: RequestFiles, files: list[Path], named: dict[str, Path]
    ) -> Iterator[Any]:
        """Reads the files lazily, and adds an entry to `pending` for each request."""
        to = self.destination
        for index, path in enumerate(files or [None]):
            if to and self._is_done(index, to.target(index, None)):
                self.skipped += 1
                continue
            label = str(path or " ".join(f"{name}={file}" for name, file in named.items()))
            try:
                values = reader.read(path)
                with within(printable(label)):
                    entries = self._entries(index, label, len(values))
            except Error as error:
                self.pending.append(_Pending(index, label, error=error))
                continue
            due = [
                (entry, value)
                for entry, value in zip(entries, values)
                if not self._is_done(index, entry.target)
            ]
            self.skipped += len(entries) - len(due)
            self.pending.extend(entry for entry, _ in due)
            yield from (value for _, value in due)

    def _is_done(self, file: int, target: Path | None) -> bool:
        return bool(self.answered and target and self.answered.has(file, target))

    def _entries(self, file: int, label: str, count: int) -> list[_Pending]:
        to = self.destination
        return [
            _Pending(
                file,
                f"{label}, record {record}" if record else label,
                to.target(file, record) if to else None,
            )
            for record in ([None] if count == 1 else range(1, count + 1))
        ]

    def _answers(self, requests: Iterator[Any]) -> Iterator[tuple[_Pending, Any]]:
        if self.raw:
            answers = self._raw_replies(requests)
        elif self.in_session:
            answers = self._session_replies(requests)
        else:
            answers = self.client.map(
                self.model, requests, version=self.version, return_errors=True
            )
        with contextlib.closing(answers):
            for answer in answers:
                while (entry := self.pending.popleft()).error:
                    yield entry, None
                yield entry, answer
        while self.pending:
            yield self.pending.popleft(), None

    def _session_replies(self, requests: Iterator[Any]) -> Generator[Any, None, None]:
        with self.client.session(self.model, version=self.version) as session:
            for value in requests:
                try:
                    yield session.predict(value)
                except Error as error:
                    yield error

    def _raw_replies(self, requests: Iterator[Any]) -> Generator[bytes | Error, None, None]:
        """Sends one at a time, as in such a handler one bad request fails its whole batch."""
        from tensorferry.protocol.failures import read_failure

        for fields in requests:
            try:
                raw = self.client.predict(self.model, fields=fields, version=self.version, raw=True)
            except Error as error:
                yield error
            else:
                failure = read_failure(memoryview(raw))
                yield failure if failure and failure.request_id else raw  # a TensorHandler's error

    def _show(self, entry: _Pending, answer: Any, counter: str) -> None:
        from tensorferry.wire.decoder import decode

        if entry.error:
            raise entry.error
        with within(printable(entry.label)):
            if isinstance(answer, Error):
                raise answer
            if self.raw and not looks_like_message(answer):
                self._show_bytes(entry, answer, counter)
                return
            value = decode(answer) if self.raw else answer
            value = _show_value(counter + entry.label, value, self.pick)
            if self.destination and entry.target:
                _say(f"  {self.destination.save(value, entry.target, self.model)}")

    def _show_bytes(self, entry: _Pending, reply: bytes, counter: str) -> None:
        to = self.destination
        if self.pick is not None or (to and to.is_format_given):
            raise Error(
                "the reply is not a tensorferry message, so it can only be shown or saved as it "
                "came; leave out --pick and --to"
            )
        if to and entry.target:
            _say(counter + entry.label, f"  {to.save_bytes(reply, entry.target, 'as it came')}")
        elif not counter and not sys.stdout.isatty():  # for the next program in a pipe
            click.echo(reply, nl=False)
        else:
            _say(counter + entry.label, *(f"  {line}" for line in _lines(reply)))


def _show_value(title: str, value: Any, pick: str | None) -> Any:
    """Returns the part that was shown."""
    from tensorferry.files.summary import MAX_CHARS, summarize_value  # these import torch
    from tensorferry.interop.leaves import picked

    value = value if pick is None else picked(value, pick)
    _say(title, *table(summarize_value(value if pick is None else {pick: value})))
    if isinstance(value, str) and len(value) > MAX_CHARS:  # the table truncates it
        _say(*(f"    {line}" for line in value.splitlines()))
    return value


def _lines(reply: bytes) -> list[str]:
    text = reply.decode(errors="replace")
    if "\ufffd" not in text and "\0" not in text:
        return text.expandtabs().splitlines() or ["an empty reply"]
    kind = kind_by_magic(reply)
    return [f"{kind.noun if kind else 'binary data'}, {len(reply):,} bytes; save it with --output"]


def _say(*lines: str) -> None:
    """Prints to `sys.stdout`, which the progress bar may replace. Escapes what it cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding)
    click.echo(text, file=sys.stdout)


def _note(text: str) -> None:
    click.echo(f"note: {printable(text)}", file=sys.stderr)


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    """The bar of `Client.map` cannot count unread files, or let lines be printed above it."""
    from rich import console, progress

    screen = console.Console(stderr=True, soft_wrap=True)
    if total < 2 or not screen.is_terminal:
        yield lambda _: None
        return
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, console=screen, transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
