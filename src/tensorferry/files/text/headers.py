"""Detects row labels and headers that look like data, such as row numbers or years."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorferry.errors import DecodeError, quoted
from tensorferry.files.text.cells import is_number
from tensorferry.interop.bounds import Number

_YEARS = range(1900, 2101)
_ONLY_FIRST_IS_QUOTED = re.compile(r'"[^"]*"[^"]+')


class Row(NamedTuple):
    line: int
    cells: list[str]
    text: str

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def shown(self) -> str:
        return quoted(" | ".join(self.filled[:40]))

    def cell(self, column: int) -> str:
        return "".join(self.cells[column : column + 1])


def counts_from(cells: Sequence[str], start: int) -> bool:
    return all(cell == str(number) for number, cell in enumerate(cells, start))


def aligned_header(header: Row, rows: list[Row], separator: str) -> Row:
    """Add the empty header cell that R's write.table omits above its row names."""
    width = len(header.filled)
    if not header.cells[0] or any(len(row.filled) != width + 1 for row in rows):
        return header
    labels = [row.cells[0] for row in rows]
    # Between commas, 1,5 and 2,5 may be decimals and not the rows 1 and 2.
    may_be_decimals = separator == "," and not any("." in row.text for row in rows)
    is_counted = len(rows) > 1 and counts_from(labels, 1) and not may_be_decimals
    is_title = width == 1
    if _has_quoted_labels(rows) or (not is_title and (is_counted or _are_names(labels))):
        return header._replace(cells=["", *header.cells])
    return header


def has_row_labels(header: Row | None, rows: list[Row], columns: range) -> bool:
    """Whether the first column is the index that pandas and R write."""
    labels = [row.cell(columns[0]) for row in rows]
    if header is None:
        return len(columns) > 1 and _has_quoted_labels(rows) and counts_from(labels, 1)
    first, *others = (header.cell(column) for column in columns)
    if first not in ("", "Unnamed: 0") or not others or not all(others):
        return False
    if (
        counts_from(labels, 0)
        or counts_from(labels, 1)
        or _are_names(labels)
        or _has_quoted_labels(rows)
    ):
        return True
    raise DecodeError(
        f"line {header.line:,}: column {columns[0] + 1} has no name, so {quoted(labels[0])} below "
        "can be data or a row's label; name the column, or delete it (index=False in pandas)"
    )


def first_row_notes(row: Row, numbers: list[Number], width: int) -> list[str]:
    """Notes on a first row of numbers that may be a header. Raises if that is likely."""
    first, below = numbers[:width], numbers[width:]
    if not below or any(type(number) is not int for number in first):
        return []
    is_count = first == list(range(width))
    is_over_decimals = all(type(number) is float for number in below[:width])
    if _are_years(first, below) or (
        width > 1 and is_over_decimals and _looks_like_header(first, below)
    ):
        header = "the header that pandas writes" if is_count else "a header"
        raise DecodeError(
            f"line {row.line:,}: {row.shown} can be data, or {header}; delete the line or start "
            f'it with "# ", or if it is data, write its {first[0]} as {first[0]}.0'
        )
    if is_count or (width > 1 and (is_over_decimals or _looks_like_header(first, below))):
        return [f"line {row.line:,} is taken as data, not as a header: {row.shown}"]
    return []


def _has_quoted_labels(rows: list[Row]) -> bool:
    """R quotes a row's name, but not its numbers. A quoted "1,5" is a number, not a name."""
    return all(
        _ONLY_FIRST_IS_QUOTED.fullmatch(row.text)
        and (row.cells[0].isdigit() or _are_names(row.cells[:1]))
        for row in rows
    )


def _are_names(labels: list[str]) -> bool:
    """A name starts with a letter: 5kg and 10% are values with units."""
    return all(label[:1].isalpha() and not is_number(label) for label in labels)


def _are_years(first: list[Number], below: list[Number]) -> bool:
    is_year = [type(n) is int and n in _YEARS for n in first + below[: len(first)]]
    if not all(is_year[: len(first)]) or all(is_year) or not _is_in_order(first):
        return False
    steps = {abs(later - earlier) for earlier, later in zip(first, first[1:])}
    is_regular = steps == {1} or (len(first) > 2 and len(steps) == 1)
    return is_regular or float in map(type, below)


def _looks_like_header(first: list[Number], below: list[Number]) -> bool:
    """Whether the row is sorted integers, such as wavelengths, unlike the rows below it."""
    is_only_whole_row = len(below) >= 3 * len(first) and int not in map(type, below)
    is_apart = all(min(first[0], first[-1]) > number for number in below)
    return _is_in_order(first) and (first == [*range(len(first))] or is_only_whole_row or is_apart)


def _is_in_order(numbers: list[Number]) -> bool:
    return sorted(set(numbers)) in (numbers, numbers[::-1])
