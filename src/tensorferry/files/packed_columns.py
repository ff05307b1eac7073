"""The column names that an archive's examples were packed with. Needs only NumPy."""

from __future__ import annotations

import json
import zipfile
from typing import Any

from tensorferry.errors import InvalidInput, listed
from tensorferry.files import disk
from tensorferry.files.text.columns import Names, order_of
from tensorferry.wire.signature import Spec

_SIGNATURE_FILE = "tensorferry-signature.json"  # as in mar.py, which needs more than NumPy


def packed_columns(archive: zipfile.ZipFile, expected: Names | None) -> Names | None:
    """The names in the first input. Raises if the examples are in another order than `expected`."""
    if _SIGNATURE_FILE not in archive.namelist():
        return None
    with disk.parsing("its signature is damaged"):
        [text] = disk.read_members(archive, [_SIGNATURE_FILE]).values()
        first: dict[str, Any] = next(iter(json.loads(text)["inputs"].values()), {})
        names = Spec(columns=first.get("columns")).columns
    if names and expected and order_of(names, expected) != list(range(len(expected))):
        raise InvalidInput(
            f"expected the columns {listed(expected)}, got examples that were packed with "
            f"{listed(names)}; give their table instead"
        )
    return names
