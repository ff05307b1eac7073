"""What predict puts on the terminal: answers, notes, errors and a progress bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich import console, progress

from tensorferry.cli.inspect import table
from tensorferry.errors import printable


def show_value(title: str, value: Any, pick: str | None) -> Any:
    """Returns the part that was shown."""
    from tensorferry.files.summary import MAX_CHARS, summarize_value  # these import torch
    from tensorferry.interop.leaves import picked

    value = value if pick is None else picked(value, pick)
    say(title, *table(summarize_value(value if pick is None else {pick: value})))
    if isinstance(value, str) and len(value) > MAX_CHARS:  # the table truncates it
        say(*(f"    {line}" for line in value.splitlines()))
    return value


def say(*lines: str) -> None:
    """Prints to `sys.stdout`, which the progress bar may replace. Escapes what it cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding)
    click.echo(text, file=sys.stdout)


def note(text: str) -> None:
    click.echo(f"note: {printable(text)}", file=sys.stderr)


@contextlib.contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    """The bar of `Client.map` cannot count unread files, or let lines be printed above it."""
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
