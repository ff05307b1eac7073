"""What bench is doing, on stderr. rich is not used, as the client's distribution lacks it."""

from __future__ import annotations

import shutil
import sys

from tensorferry.errors import printable


class Progress:
    """A terminal gets one line that keeps changing, and a log gets a line for each step."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._width = 0

    def say(self, text: str) -> None:
        """Print a line that is not overwritten."""
        self.clear()
        print(printable(text), file=sys.stderr, flush=True)

    def step(self, text: str) -> None:
        (self.show if self._is_terminal else self.say)(text)

    def show(self, text: str) -> None:
        if self._is_terminal:
            line = printable(text)[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line:<{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)

    def clear(self) -> None:
        if self._width:
            # + 2 for a ^C.
            print(f"\r{'':<{self._width + 2}}\r", end="", file=sys.stderr, flush=True)
            self._width = 0
