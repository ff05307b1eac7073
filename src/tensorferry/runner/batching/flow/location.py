"""Finds the line of the user's code that raised, in an eager, scripted or exported model."""

from __future__ import annotations

import linecache
import re
import traceback
from pathlib import Path
from types import FrameType

import torch

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in \S+\n((?: {2,}.*\n?)*)')
_NOT_THE_MODEL = (Path(torch.__file__).parent, Path(__file__).parents[3])

Line = tuple[str, int, str]  # a file, a line's number and its text


def line_of(error: BaseException) -> str:
    lines: list[Line] = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        text = linecache.getline(file, number, frame.f_globals)
        lines += (
            _before_export(frame, text) if "<eval_with_key>" in file else [(file, number, text)]
        )
    # TorchScript's error has two tracebacks. The last one is of the original source.
    return _best(lines + _lines_in(str(error).rpartition("Traceback of TorchScript")[2]))


def line_in(stack: str) -> str:
    """The same as `line_of`, for a traceback that an exporter stored as text."""
    return _best(_lines_in(stack))


def _before_export(frame: FrameType, generated: str) -> list[Line]:
    graph = getattr(frame.f_locals.get("self"), "graph", None)
    name = generated.partition("=")[0].strip()
    node = next((node for node in getattr(graph, "nodes", ()) if node.name == name), None)
    return _lines_in(node.meta.get("stack_trace") or "") if node else []


def _lines_in(stack: str) -> list[Line]:
    traced = re.findall(r"^(\S+)\((\d+)\): \S+$", stack, re.MULTILINE)  # torch.jit.trace's format
    lines = [(file, int(number), "") for file, number in reversed(traced)]
    for file, number, code in _FRAME.findall(stack):
        marked = re.search(r"(.*)\n.*<--- HERE", code)
        lines.append((file, int(number), marked[1] if marked else code.partition("\n")[0]))
    return lines


def _best(lines: list[Line]) -> str:
    """The innermost line in the user's code, or else in a library such as transformers."""
    lines = [
        line
        for line in lines
        if not any(Path(line[0]).is_relative_to(folder) for folder in _NOT_THE_MODEL)
        and "-packages/torch/" not in line[0]  # torch on the machine that traced the model
    ]
    own = [line for line in lines if "-packages/" not in line[0]]
    if not lines:
        return ""
    file, number, text = (own or lines)[-1]
    return f"{Path(file).name}:{number}" + (f", `{text.strip()[:120]}`" if text.strip() else "")
