"""Parses the numbers in a table's cells. A file has one decimal mark, either . or , throughout."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from tensorferry.errors import DecodeError, quoted
from tensorferry.interop.bounds import Locator, Number

_WORDS: dict[str, Number] = {
    "true": True,
    "false": False,
    **{
        sign + word: float(sign + word)
        for sign in ("", "+", "-")
        for word in ("nan", "inf", "infinity")
    },
}
_THOUSANDS_SEPARATORS = " '\u2019\u00a0\u202f\u2009"
_SPELLINGS = {
    mark: re.compile(
        rf"[-+\u2212]?(?:(?:\d+|[1-9]\d{{0,2}}([{other}{_THOUSANDS_SEPARATORS}])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+\u2212]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_FOR_PYTHON = {
    mark: str.maketrans(f"{mark}\u2212", ".-", other + _THOUSANDS_SEPARATORS)
    for mark, other in (".,", ",.")
}
_AMBIGUOUS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,])\d{3}", re.ASCII)
_MAX_CHARS = 400


def is_number(cell: str) -> bool:
    return len(cell) <= _MAX_CHARS and (
        bool(_SPELLINGS["."].fullmatch(cell) or _SPELLINGS[","].fullmatch(cell))
        or cell.lower() in _WORDS
    )


def numbers_of(cells: Sequence[str], place: Locator, *, usual_mark: str | None) -> list[Number]:
    """Parse cells that all pass `is_number`. `usual_mark` is the decimal mark by default."""
    table = _FOR_PYTHON[_decimal_mark(cells, place, usual_mark)]
    numbers: list[Number] = []
    for index, cell in enumerate(cells):
        text = cell.translate(table)
        if text.lstrip("+-").isdigit():
            numbers.append(int(text))
        elif text[-1].isalpha():
            numbers.append(_WORDS[text.lower()])
        elif math.isinf(number := float(text)):
            raise DecodeError(
                f"{place(index)}: expected a number that fits float64, got {quoted(cell)}"
            )
        else:
            numbers.append(number)
    return numbers


def _decimal_mark(cells: Sequence[str], place: Locator, usual: str | None) -> str:
    certain: dict[str, int] = {}  # for each decimal mark, the first cell that clearly uses it
    ambiguous: dict[str, int] = {}  # for each mark, the first ambiguous cell, such as 1,234
    thousands_marks: set[str | None] = set()
    for index, cell in enumerate(cells):
        if "." not in cell and "," not in cell:
            continue
        if either := _AMBIGUOUS.fullmatch(cell):
            ambiguous.setdefault(either[1], index)
            continue
        for mark, spelling in _SPELLINGS.items():
            if match := spelling.fullmatch(cell):
                certain.setdefault(mark, index)
                thousands_marks.add(match[1])
                break
    if len(certain) > 1:
        first, second = sorted(certain.values())
        raise DecodeError(
            f"{place(second)}: expected the decimal mark of {quoted(cells[first])} "
            f"({place(first)}), got {quoted(cells[second])}; use one mark throughout"
        )
    decimal = next(iter(certain), usual)
    for mark, index in ambiguous.items():
        if mark != decimal and mark not in thousands_marks:
            cell = cells[index]
            whole = cell.replace(mark, "")
            fraction = cell.replace(mark, ".")
            raise DecodeError(
                f"{place(index)}: {quoted(cell)} can mean {whole} or {fraction}; "
                f"write it as {whole}, or as {cell.replace(mark, decimal or mark)}0"
            )
    return decimal or "."
