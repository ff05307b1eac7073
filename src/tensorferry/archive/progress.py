"""What `pack` prints to stderr: the running step, notes and warnings."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from tensorferry.errors import printable


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def step(title: str, *, shown: bool) -> Iterator[None]:
    """A spinner and a clock on a terminal, and one line anywhere else."""
    console = Console(stderr=True, quiet=not shown)
    if not console.is_terminal:
        console.out(f"{title} ...", highlight=False)
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console) as progress:
        task = progress.add_task(title, total=1)
        yield
        progress.advance(task)
