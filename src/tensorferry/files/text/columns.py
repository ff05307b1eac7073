"""Finds the names of a table's columns, and matches them to the names that a model has."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorferry.errors import InvalidInput, listed, suggestion
from tensorferry.files.text.cells import is_number
from tensorferry.files.text.headers import Row

Names = tuple[str, ...]

_UNIT = re.compile(r"\[.*\]|\(.*\)")
_PUNCTUATION = re.compile(r"[,;|\t]")


class Heading(NamedTuple):
    """The words around a table's numbers. `headers` and `comments` have one for each column."""

    headers: list[Names]  # the likeliest first, as a title or a row of units can look like one
    comments: list[Names]  # np.savetxt writes its header as a comment
    title: Row | None  # the last line of words above the numbers
    labels: list[str]  # of the rows

    @property
    def names(self) -> Names | None:
        return next(iter(self.headers or self.comments), None)


def heading_of(
    above: list[Row], comments: list[str], labels: list[str], width: int, separator: str
) -> Heading:
    """`above` and `comments` are the lines above the numbers, from the top."""
    above = [row for row in above if not all(map(is_number, row.filled))]
    rows = (row.filled for row in above)
    # A header may also name the column of labels.
    full = [tuple(cells[-width:]) for cells in rows if len(cells) in (width, width + bool(labels))]
    headers = full[::-1]
    if len(full) > 1:  # each row may hold a part of the name, as in a pandas MultiIndex
        headers.append(tuple(map(" ".join, zip(*full))))
    headers.sort(key=_is_unlikely)
    split = (_cells_of(comment, separator) for comment in reversed(comments))
    remarks = [cells for cells in split if len(cells) == width > 1 and all(map(_is_name, cells))]
    return Heading(headers, remarks, above[-1] if above else None, labels)


def column_order(heading: Heading, expected: Names) -> list[int] | None:
    """Which of the table's columns has each expected name. None if the table names none."""
    for names in heading.headers or heading.comments:
        if order := order_of(names, expected):
            return order
    if heading.headers:
        raise other_columns(heading.headers[0], expected)
    for names in heading.comments:
        if _share_a_name(names, expected):
            raise other_columns(names, expected)
    if _share_a_name(heading.labels, expected):
        raise InvalidInput(
            f"expected {listed(expected)} as columns, got them as rows; transpose the table"
        )
    if heading.title:
        raise InvalidInput(
            f"line {heading.title.line:,}: expected a header with the columns {listed(expected)}, "
            f"got {heading.title.shown}; separate the names as the numbers are separated, or if "
            'that is a title, start it with "# "'
        )
    return None


def order_of(names: Sequence[str], expected: Sequence[str]) -> list[int] | None:
    """Where each expected name is. None unless the names are the same, in one possible order."""
    for spelled in (str, _folded):
        got = list(map(spelled, names))
        wanted = list(map(spelled, expected))
        if got == wanted:
            return list(range(len(got)))
        places = {name: index for index, name in enumerate(got)}
        if len(places) == len(got) and sorted(got) == sorted(wanted):
            return [places[name] for name in wanted]
    return None


def other_columns(names: Sequence[str], expected: Sequence[str]) -> InvalidInput:
    got = set(map(_folded, names))
    wanted = set(map(_folded, expected))
    problems = []
    if missing := [name for name in expected if _folded(name) not in got]:
        problems.append(f"missing {listed(missing)}")
    if surplus := [name for name in names if _folded(name) not in wanted]:
        problems.append(f"surplus {listed(surplus)}{suggestion(surplus[0], missing)}")
    problem = "; ".join(problems) or f"got {listed(names)}, which cannot be put in order"
    return InvalidInput(f"columns: {problem}. Expected {listed(expected)}")


def _is_unlikely(names: Names) -> bool:
    return len(set(names)) < len(names) or all(map(_UNIT.fullmatch, names))


def _cells_of(comment: str, separator: str) -> Names:
    text = comment.strip().removeprefix("#")
    is_spaced = separator == " " and not _PUNCTUATION.search(text)
    cells = text.split() if is_spaced else _PUNCTUATION.split(text)
    return tuple(cell.strip().strip('"') for cell in cells)


def _is_name(cell: str) -> bool:
    return bool(cell) and not is_number(cell)


def _share_a_name(names: Iterable[str], expected: Names) -> bool:
    return not set(map(_folded, expected)).isdisjoint(map(_folded, names))


def _folded(name: str) -> str:
    """The same for the usual ways to type a name: `Living area`, `living_area`, `#living-area`."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip("# ")
