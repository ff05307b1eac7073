"""TorchServe's config.properties."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

_ENTRY = re.compile(r"((?:\\.|[^\\=: \t\f])*)[ \t\f]*[=:]?[ \t\f]*(.*)")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}
_VARIABLE = re.compile(r"\$\$([^$]+)\$\$")


def _or_empty(name: str) -> str:
    return os.environ.get(name, "")


def read_properties(path: Path, variable: Callable[[str], str] = _or_empty) -> dict[str, str]:
    """As Java reads the file. `variable` gives the value for each of TorchServe's $$NAMES$$."""
    entries = filter(None, map(_ENTRY.match, _lines(path.read_text("latin-1"))))
    return {
        _unescaped(entry[1]): _VARIABLE.sub(lambda name: variable(name[1]), _unescaped(entry[2]))
        for entry in entries
    }


def _lines(text: str) -> Iterator[str]:
    """Without comments. An odd number of backslashes at its end joins a line to the next."""
    start = ""
    for line in [*text.removeprefix("\xef\xbb\xbf").split("\n"), ""]:
        line = line.lstrip(" \t\f")
        if not start and line[:1] in ("", "#", "!"):
            continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            start += line[:-1]
        else:
            yield start + line
            start = ""


def _unescaped(text: str) -> str:
    units = _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else _CONTROLS.get(m[2], m[2]), text)
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
