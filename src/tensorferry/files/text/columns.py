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
    """The words around a table's numbers. `headers` and `commented` have one for each column."""

    headers: list[Names]  # the likeliest first, as a title or a row of units can look like one
    commented: Names | None  # np.savetxt writes its header as a comment
    comments: list[Names]  # all of them, in cells
    title: Row | None  # the last line of words above the numbers
    labels: list[str]  # of the rows

    @property
    def names(self) -> Names | None:
        return next(iter(self.headers), self.commented)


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
    texts = [comment.strip().removeprefix("#") for comment in reversed(comments)]
    commented = next(
        (_cells_of(text) for text in texts if _is_header(text, width, separator)), None
    )
    title = above[-1] if above else None
    return Heading(headers, commented, list(map(_cells_of, texts)), title, labels)


def column_order(heading: Heading, expected: Names) -> list[int] | None:
    """Which of the table's columns has each expected name. None if the table names none."""
    for names in heading.headers or heading.comments:
        if order := order_of(names, expected):
            return order
    if heading.headers:
        raise InvalidInput(_difference(heading.headers[0], expected))
    for names in heading.comments:
        if names == heading.commented or 2 * _count_among(names, expected) >= len(names) > 0:
            raise InvalidInput(
                f"{_difference(names, expected)}. If the comment is no header, add one below it"
            )
    if _count_among(heading.labels, expected):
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


def _difference(names: Sequence[str], expected: Sequence[str]) -> str:
    got = set(map(_folded, names))
    wanted = set(map(_folded, expected))
    problems = []
    if missing := [name for name in expected if _folded(name) not in got]:
        problems.append(f"missing {listed(missing)}")
    if surplus := [name for name in names if _folded(name) not in wanted]:
        problems.append(f"surplus {listed(surplus)}{suggestion(surplus[0], missing)}")
    problem = "; ".join(problems) or f"got {listed(names)}, which cannot be put in order"
    return f"columns: {problem}. Expected {listed(expected)}"


def _is_unlikely(names: Names) -> bool:
    return len(set(names)) < len(names) or all(map(_UNIT.fullmatch, names))


def _cells_of(comment: str) -> Names:
    cells = _PUNCTUATION.split(comment) if _PUNCTUATION.search(comment) else comment.split()
    return tuple(cell.strip().strip('"') for cell in cells)


def _is_header(comment: str, width: int, separator: str) -> bool:
    """Whether a comment has a name for each column, and does not read as a remark."""
    cells = _cells_of(comment)
    if _PUNCTUATION.search(comment):
        is_remark = ", " in comment and any(" " in cell for cell in cells)
    else:
        is_remark = separator != " "
    are_names = all(cells) and not any(map(is_number, cells))
    return len(cells) == width > 1 and are_names and not is_remark


def _count_among(names: Iterable[str], expected: Names) -> int:
    return len(set(map(_folded, expected)).intersection(map(_folded, names)))


def _folded(name: str) -> str:
    """The same for the usual ways to type a name: `Living area`, `living_area`, `#living-area`."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip("# ")
