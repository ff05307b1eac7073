"""Files that a model takes as they are: its text, or its bytes. Needs no torch."""

from __future__ import annotations

import json
import re

from tensorferry.errors import InvalidInput
from tensorferry.files.disk import normalize_newlines, unicode_text
from tensorferry.wire.lookalikes import MEDIA, kind_by_magic

CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x1a\x1c-\x1f]")  # marks a file as binary
_LIST_START = re.compile(r"""\[\s*["'\[\]{]""")  # and not "[CLS] a text" or "[1] A footnote"


def text_at_start(data: bytes, size: int = 2**16) -> str:
    """The first `size` bytes as text. The default is enough to detect a format."""
    return normalize_newlines(data[:size].decode(json.detect_encoding(data), "replace")).lstrip()


def media_name(data: bytes) -> str | None:
    """A name such as "a JPEG image", or None if the bytes are no image or sound."""
    kind = kind_by_magic(data)
    return kind.noun if kind in MEDIA else None


def is_text(data: bytes) -> bool:
    start = text_at_start(data)
    # Without a byte-order mark, UTF-16's byte order is certain only if the text starts in ASCII.
    is_unsure = json.detect_encoding(data).endswith(("-le", "-be")) and not start[:2].isascii()
    return not is_unsure and not CONTROL_CHARACTER.search(start)


def opens_as_list(data: bytes) -> bool:
    """Whether the text is meant as JSON, so that a mistake in it should be reported."""
    return _LIST_START.match(text_at_start(data)) is not None


def read_text(data: bytes) -> str:
    if not is_text(data):
        got = media_name(data) or "a binary file; if it is text, save it as UTF-8"
        raise InvalidInput(f"expected text, got {got}")
    return unicode_text(data).rstrip("\n")  # editors add a final newline


def as_one_item(data: bytes) -> list[str | bytes]:
    """For an input that takes a list, as the server reads a file from curl."""
    if not data:
        raise InvalidInput("expected a list or a text, got an empty file")
    return [data if media_name(data) and not is_text(data) else read_text(data)]
