"""Reads CSV and similar tables: rows of numbers, below optional titles and a header.

Skipped lines and columns are reported in notes. A table with two likely meanings is refused.
"""

from __future__ import annotations

import codecs
import csv
import json
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorferry.errors import DecodeError, quoted
from tensorferry.files.disk import normalize_newlines
from tensorferry.files.text.cells import is_number, numbers_of
from tensorferry.files.text.columns import Heading, heading_of
from tensorferry.files.text.headers import (
    Row,
    aligned_header,
    counts_from,
    first_row_notes,
    has_row_labels,
)
from tensorferry.interop.bounds import Number

_COMMENT = re.compile(r"\s*#(?:\s|$)")  # but not a spreadsheet's #N/A
_DECLARATION = re.compile(r'"?sep=([,;|\t ])"?[,;\s]*', re.IGNORECASE)
_NUMBER_WORDS = re.compile(r"infinity|inf|nan|true|false|(?<=[\d.])e", re.IGNORECASE)
_LETTER = re.compile(r"[^\W\d_]")
_NO_VALUE = re.compile(r"n/?a|<na>|null|none|nil|missing|#n/a|#[\w/]+[!?]", re.IGNORECASE)
_EMPTY_CELL = '""'  # how pandas writes NaN in a lone column
_SAMPLE_LINES = 200
_UNLESS_DATA = 'if the line is not data, delete it or start it with "# "'


class Table(NamedTuple):
    numbers: list[Number]  # row by row, as they were written
    lines: list[int]
    columns: Sequence[int]  # where each one is in the file
    notes: list[str]
    heading: Heading

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lines), len(self.columns)

    def place(self, index: int) -> str:
        row, column = divmod(index, len(self.columns))
        return f"line {self.lines[row]:,}, column {self.columns[column] + 1:,}"

    def in_order(self, order: list[int]) -> Table:
        starts = range(0, len(self.numbers), len(self.columns))
        numbers = [self.numbers[start + column] for start in starts for column in order]
        return self._replace(numbers=numbers, columns=[self.columns[column] for column in order])


def looks_like_table(text: str) -> bool:
    """Whether some line has a number between its separators, or holds nothing but numbers."""
    for line in text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]:
        cells = (cell.strip() for cell in re.split(r'[,;|\t"]', line))
        if any(cell and all(map(is_number, cell.split() or [""])) for cell in cells):
            return True
    return False


def parse_table(data: bytes) -> Table:
    return table_in(_decoded(data))


def table_in(text: str) -> Table:
    written = text.split("\n")
    # Comments become empty lines, so that line numbers stay right.
    lines = ["" if _COMMENT.match(line) else line for line in written]
    separator = _separator(lines)
    rows = _rows(lines, separator)
    above, rows = _split_at_numbers(rows, separator)
    header = aligned_header(above[-1], rows, separator) if above else None
    notes = [f"line {row.line:,} is taken as a title or header: {row.shown}" for row in above[:5]]
    if len(above) > 5:
        notes.append(f"so are the lines up to {above[-1].line:,}")

    columns = _columns(header, rows, separator)
    if len(columns) == 1:
        _check_lone_column(above, lines)
    if gaps := [a.line + 1 for a, b in zip(rows, rows[1:]) if b.line > a.line + 1]:
        more = f", with {len(gaps) - 1:,} more gaps" if gaps[1:] else ""
        notes.append(f"line {gaps[0]:,} has no numbers and is left out{more}")
    labels = []
    if has_row_labels(header, rows, columns):
        notes.append(f"column {columns[0] + 1} has no name and labels the rows, so it is left out")
        labels = [row.cell(columns[0]) for row in rows]
        columns = columns[1:]
    comments = list(filter(_COMMENT.match, written[: rows[0].line]))
    heading = heading_of(above, comments, labels, len(columns), separator)
    table = Table([], [row.line for row in rows], columns, notes, heading)
    cells = [cell for row in rows for cell in _cells(row, columns, separator)]
    is_unnamed = not labels and (not header or len(header.filled) != len(columns))
    if is_unnamed:
        notes += _ambiguity_notes(header, rows, separator)
    # Locales that separate cells with semicolons often write 1234 as 1.234.
    usual_mark = None if separator == ";" else "."
    numbers = numbers_of(cells, table.place, usual_mark=usual_mark)
    if is_unnamed:
        notes += first_row_notes(rows[0], numbers, len(columns))
    return table._replace(numbers=numbers)


def _decoded(data: bytes) -> str:
    import charset_normalizer  # imported late, so that other commands start sooner

    # Decoded in a code page, a BOM becomes letters, and the first row would pass for a header.
    data = data.removeprefix(codecs.BOM_UTF8)
    # The encodings are limited, as charset_normalizer mistakes some short tables for UTF-16, and
    # some UTF-8 for a code page. These two code pages cover the thousands separators, and a
    # header in another one is misread the same way in every file.
    unicode = json.detect_encoding(data).removesuffix("-sig")
    encodings = [unicode, *(["cp1252", "latin_1"] if unicode == "utf-8" else [])]
    readings = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=math.inf)
    if not readings:
        raise DecodeError(f"expected {unicode[:6].upper()} text, got other bytes; is it cut short?")
    return normalize_newlines(str(max(readings, key=lambda r: r.encoding.startswith("utf"))))


def _separator(lines: list[str]) -> str:
    if declared := _DECLARATION.fullmatch(lines[0]):
        lines[0] = ""
        return declared[1]
    # Only rows of numbers are looked at, as a title may hold any punctuation.
    sample = [line[:4096] for line in lines if line.strip()][:_SAMPLE_LINES]
    sample = [line for line in sample if not _LETTER.search(_NUMBER_WORDS.sub("", line))] or sample
    bare = [re.sub(r'"[^"]*"', "0", line).strip() for line in sample]
    text = ",".join(part.strip(" \t") for part in "\n".join(bare).split(","))
    return next((mark for mark in ";|\t, " if mark in text), ",")


def _rows(lines: list[str], separator: str) -> list[Row]:
    source = (f"{line.strip() if separator == ' ' else line.rstrip(' ')}\n" for line in lines)
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(Row(line, stripped, lines[line - 1].strip()))
            line = reader.line_num + 1
    except csv.Error as error:
        raise DecodeError(
            f"line {line:,}: expected cells with whole quotation marks, got "
            f"{quoted(lines[line - 1])} ({quoted(str(error))}); {_UNLESS_DATA}"
        ) from None
    return rows


def _split_at_numbers(rows: list[Row], separator: str) -> tuple[list[Row], list[Row]]:
    """Split into the titles and header, and the data. A first data row with a typo stays data."""
    whole = next((row for row in rows if all(map(is_number, row.filled))), None)
    width = len((whole or rows[-1]).filled) if rows else 0
    for index, row in enumerate(rows):
        filled = row.filled
        if any(map(is_number, filled)):
            is_other_width = len(filled) != width if separator == " " else len(filled) < width
            is_title = is_other_width and _is_word(filled[0])
            is_above = is_title or _is_pandas_header(row, rows[index + 1 : index + 2])
        else:
            is_above = any(map(_is_word, filled))
        if not is_above:
            return rows[:index], rows[index:]
    raise DecodeError("expected a table of numbers, got no row of them")


def _is_word(cell: str) -> bool:
    if cell.startswith("[") and cell.endswith("]"):  # a unit, such as [%] or [1/s]
        return True
    if re.match(r"\W*\d", cell):  # 5kg and 1O are bad values, but "2024 results" is a title
        return bool(re.search(r"[^\W\d_]{4}", cell))
    return bool(_LETTER.search(cell)) and not _NO_VALUE.fullmatch(cell)


def _is_pandas_header(row: Row, below: list[Row]) -> bool:
    """pandas writes the header ,0,1,2 for an index and columns that have no names."""
    return not row.cells[0] and counts_from(row.cells[1:], 0) and any(r.cells[0] for r in below)


def _columns(header: Row | None, rows: list[Row], separator: str) -> range:
    """The columns up to the first row's last one, without a spreadsheet's empty margins."""
    used = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    columns = range(min(used), max(column for column in used if column < len(rows[0].cells)) + 1)
    if header is None or (names := len(header.filled)) in (1, len(columns)):
        return columns
    has_index = names == len(columns) - 1
    is_title = separator == " " and (not has_index or any(map(is_number, header.filled)))
    if is_title or (has_index and not header.cell(columns[0])):
        return columns
    raise DecodeError(
        f"line {rows[0].line:,}: expected {names:,} numbers, as {header.shown} on line "
        f"{header.line:,} has names, got {len(columns):,}: {rows[0].shown}; fill each column, "
        'write decimals with a point, or if that is a title, start it with "# "'
    )


def _check_lone_column(above: list[Row], lines: list[str]) -> None:
    """In a single column, a bad value can look like a header, and a missing one like a gap."""
    for row in above[-1:]:
        numbers = [word for word in row.filled[0].split() if is_number(word)]
        is_under_header = len(above) > 1 and above[-2].line == row.line - 1
        if any(is_under_header or not number.isdigit() for number in numbers):
            raise DecodeError(
                f"line {row.line:,}: {row.shown} can be a header or a value; leave only the "
                f"number, or {_UNLESS_DATA}"
            )
    if _EMPTY_CELL in lines:
        raise DecodeError(
            f"line {lines.index(_EMPTY_CELL) + 1:,}: expected a number, got an empty cell; "
            "fill it (nan is a number), or delete the line"
        )


def _cells(row: Row, columns: range, separator: str) -> list[str]:
    cells = row.cells[columns.start : columns.stop]
    has_more = any(row.cells[columns.stop :])
    if has_more or len(cells) < len(columns):
        raise DecodeError(
            f"line {row.line:,}: expected {len(columns):,} numbers, as in the first row, got "
            f"{row.shown}; fill each column, and write decimals with a point"
        )
    for column, cell in zip(columns, cells):
        # Between commas, "5 200" may be the middle of "1,5 200,5".
        if not is_number(cell) or (separator == "," and " " in cell):
            got = f"{quoted(cell)}; correct it" if cell else "an empty cell; fill it"
            raise DecodeError(
                f"line {row.line:,}, column {column + 1:,}: expected a number, got {got} "
                f"(nan is a number), or {_UNLESS_DATA}"
            )
    return cells


def _ambiguity_notes(title: Row | None, rows: list[Row], separator: str) -> list[str]:
    """Note that a row such as 1,5 could be one number or two. Raises if one is as likely."""
    first = rows[0]
    width = len(first.filled)
    texts = [separator.join(row.filled) for row in rows]
    if width > 1 and separator in ", " and all(map(is_number, texts)):
        is_padded = any(re.match(r"0\d", cell) for row in rows for cell in row.filled[1:])
        is_grouped = separator == "," and all(re.search(r"^[^,]+,\d{3}(\.|$)", t) for t in texts)
        if is_padded or is_grouped or (title and len(title.filled) == 1):
            raise DecodeError(
                f"line {first.line:,}: {quoted(texts[0])} can be one number or {width}; for "
                f"{width}, add a header that names each column, and for one, write numbers as "
                "1234.5"
            )
        return [f"{quoted(texts[0])} is taken as {width} numbers, not as one"]
    return []
