"""Untrusted JSON. Its size is checked before parsing, and no value is silently changed."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection
from typing import Any

from tensorferry.errors import DecodeError, TooLarge, quoted
from tensorferry.interop.bounds import MAX_ITEMS
from tensorferry.wire.header import without_duplicates

MAX_JSON_BYTES = 2**25
MAX_JSON_VALUES = 2**21

# Parsed JSON can take thirty times its size in memory, so the characters that create objects are
# counted first.
_MAX_MARKS = {
    b",": ("values", MAX_JSON_VALUES),
    b"[": ("lists", 2**19),
    b"{": ("objects", 2**16),
    b'"': ("quotation marks", 4 * MAX_ITEMS),
}
_STRING_OR_BRACE = re.compile(rb'"[^"]*"?|[{}]')
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789E", b"000000000e")
_USE_BINARY = "put large tensors in binary form"


def parse_json(text: bytes | memoryview) -> Any:
    """Parse a body from the network, within the size limits."""
    if len(text) > MAX_JSON_BYTES:
        raise TooLarge(
            f"expected at most {MAX_JSON_BYTES:,} bytes of JSON, got {len(text):,}; {_USE_BINARY}"
        )
    text = bytes(text)
    for mark, (name, limit) in _MAX_MARKS.items():
        if len(text) > limit and (count := text.count(mark)) > limit:
            raise TooLarge(
                f"expected at most {limit:,} {name} in JSON, got {count:,}; {_USE_BINARY}"
            )
    return load_json(text)


def load_json(text: bytes) -> Any:
    """Parse UTF-8 of any size. Accepts NaN and Infinity, which Python and Triton's client write."""
    # Checking each float is slow, so it is done only if one is long enough to overflow.
    outline = text.translate(_DIGITS_AS_ZEROS, b"+")
    may_overflow = b"e000" in outline or b"0" * 200 in outline
    try:
        return json.loads(
            text.decode("utf-8-sig"),
            object_pairs_hook=lambda pairs: without_duplicates(pairs, "the JSON"),
            parse_float=_finite if may_overflow else None,
        )
    except ValueError as error:
        raise DecodeError(f"expected valid JSON: {error}") from None
    except RecursionError:
        raise DecodeError("the JSON is nested too deeply to read") from None


def dump_json(document: Any, *, allow_nan: bool) -> bytes:
    text = json.dumps(document, separators=(",", ":"), ensure_ascii=False, allow_nan=allow_nan)
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes a valid JSON escape


def json_keys(keys: Collection[object]) -> list[str] | None:
    """The keys as JSON writes them. None if two would be the same, as 1 and "1" are."""
    names = [key if isinstance(key, str) else json.dumps(key) for key in keys]
    return names if len(set(names)) == len(names) else None


def object_end(data: bytes | memoryview) -> int | None:
    """Where the JSON object at the start ends, whatever follows. None if not within the limits."""
    # With the escapes blanked, every quotation mark opens or closes a string.
    text = bytes(data[:MAX_JSON_BYTES]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
    depth = 0
    for count, token in enumerate(_STRING_OR_BRACE.finditer(text)):
        if count > 2 * MAX_ITEMS:
            break
        mark = token[0]
        if mark == b"{":
            depth += 1
        elif mark == b"}" and (depth := depth - 1) <= 0:
            return token.end()
    return None


def _finite(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise DecodeError(f"expected a number that fits float64, got {quoted(text)}")
    return number
