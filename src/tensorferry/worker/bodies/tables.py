"""A CSV table in an HTTP body or a form, read as `tensorferry predict` reads one from a file."""

from __future__ import annotations

from typing import Any

from tensorferry.errors import InvalidInput, TooLarge, quoted
from tensorferry.files.detect import is_table
from tensorferry.files.disk import unicode_text
from tensorferry.files.text.fitting import fit_table, matched
from tensorferry.files.text.tables import table_in
from tensorferry.interop.bounds import within
from tensorferry.interop.casts import DEFAULT_FLOAT
from tensorferry.interop.plain.values import Slot

MAX_TABLE_BYTES = 2**18  # a table is read cell by cell, while other callers wait


def read_table(data: bytes, slot: Slot) -> Any:
    """The tensor for that input, or None if the data is no table."""
    if not is_table(data[:MAX_TABLE_BYTES]):
        return None
    with within(f"input {quoted(slot.path)}"):
        if len(data) > MAX_TABLE_BYTES:
            raise TooLarge(
                f"expected at most {MAX_TABLE_BYTES:,} bytes of CSV, got {len(data):,}; "
                "send fewer rows, or JSON"
            )
        table = table_in(unicode_text(data))
        ordered = matched(table, slot.spec)
        # A reply has no place for notes, so nothing may be assumed unless a header confirms it.
        if table.heading.names and not slot.spec.columns:
            raise InvalidInput(
                "the model has no names for its columns, so the header cannot be matched; leave it "
                "out, or pack the model with an example that has one"
            )
        if table.notes and not table.heading.headers:
            raise InvalidInput(
                f"the table is unclear ({table.notes[0]}); name its columns in a header, or send "
                "the rows as JSON lists"
            )
        return fit_table(ordered, slot.spec, DEFAULT_FLOAT)
