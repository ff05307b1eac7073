"""Numbers as a table spells them. One decimal mark holds for a whole file."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Union

from tensorferry.errors import DecodeError, quoted

Number = Union[bool, int, float]
Locator = Callable[[int], str]  # says where the item of that index is, for an error

_WORDS: dict[str, Number] = {
    "true": True,
    "false": False,
    **{
        sign + word: float(sign + word)
        for sign in ("", "+", "-")
        for word in ("nan", "inf", "infinity")
    },
}
_GROUPERS = " '\u2019\u00a0\u202f\u2009"
_SPELLINGS = {
    mark: re.compile(
        rf"[-+\u2212]?(?:(?:\d+|[1-9]\d{{0,2}}([{other}{_GROUPERS}])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+\u2212]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_FOR_PYTHON = {
    mark: str.maketrans(f"{mark}\u2212", ".-", other + _GROUPERS) for mark, other in (".,", ",.")
}
_EITHER_WAY = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,])\d{3}", re.ASCII)
_MAX_CHARS = 400


def is_number(cell: str) -> bool:
    return len(cell) <= _MAX_CHARS and (
        bool(_SPELLINGS["."].fullmatch(cell) or _SPELLINGS[","].fullmatch(cell))
        or cell.lower() in _WORDS
    )


def numbers_of(cells: Sequence[str], place: Locator, *, usual_mark: str | None) -> list[Number]:
    """The values of cells that are all numbers. `usual_mark` holds if none shows another."""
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
    shown: dict[str, int] = {}  # each decimal mark, and the first cell that can mean no other
    unsure: dict[str, int] = {}  # the same for the marks in cells such as 1,234
    groupers: set[str | None] = set()
    for index, cell in enumerate(cells):
        if "." not in cell and "," not in cell:
            continue
        if either := _EITHER_WAY.fullmatch(cell):
            unsure.setdefault(either[1], index)
            continue
        for mark, spelling in _SPELLINGS.items():
            if match := spelling.fullmatch(cell):
                shown.setdefault(mark, index)
                groupers.add(match[1])
                break
    if len(shown) > 1:
        first, second = sorted(shown.values())
        raise DecodeError(
            f"{place(second)}: expected the decimal mark of {quoted(cells[first])} "
            f"({place(first)}), got {quoted(cells[second])}; use one mark throughout"
        )
    decimal = next(iter(shown), usual)
    for mark, index in unsure.items():
        if mark != decimal and mark not in groupers:
            cell = cells[index]
            whole, fraction = cell.replace(mark, ""), cell.replace(mark, ".")
            raise DecodeError(
                f"{place(index)}: {quoted(cell)} can mean {whole} or {fraction}; "
                f"write it as {whole}, or as {cell.replace(mark, decimal or mark)}0"
            )
    return decimal or "."
