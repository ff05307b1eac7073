"""The safetensors header: a u64 length, then JSON that lays out the data.

Everything that a header claims is checked here, before any data is touched.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorferry.errors import DecodeError, EncodeError, quoted
from tensorferry.wire.dtypes import BY_CODE, DType
from tensorferry.wire.lookalikes import identify

VERSION = 1
MAX_HEADER_BYTES = 16 * 2**20
MAX_RANK = 32
MAX_NESTING = 64
METADATA = "__metadata__"
BARE_NAME = "tensor"
DATA_ALIGNMENT = 64
MAX_CACHED_BYTES = 4096
MAX_CACHED_HEADERS = 256

_OUR_KEY = "tensorferry"
_LENGTH_BYTES = 8
_MAX_INT64 = 2**63 - 1


class Entry(NamedTuple):
    """Where one tensor lies, counted from the start of the data."""

    dtype: DType
    shape: tuple[int, ...]
    start: int
    stop: int


@dataclass(frozen=True, eq=False)  # hashed by identity, to key caches cheaply
class Header:
    entries: dict[str, Entry]
    fields: dict[str, Any]  # tensorferry's metadata; empty in a plain safetensors buffer
    data_start: int
    message_size: int
    lone: Entry | None  # if the value is just one tensor


def remember(
    cache: dict[Any, Any], key: object, item: object, size: int, most: int = MAX_CACHED_HEADERS
) -> None:
    """Cache the item, unless its header's `size` is too large. A full cache is emptied first."""
    if size <= MAX_CACHED_BYTES:
        if len(cache) >= most:
            cache.clear()
        cache[key] = item


def write_header(entries: dict[str, Entry], fields: dict[str, Any]) -> bytes:
    """The header's length and its JSON, padded so that the data starts aligned."""
    document: dict[str, Any] = {METADATA: {_OUR_KEY: _to_json({"version": VERSION, **fields})}}
    for name, (dtype, shape, start, stop) in entries.items():
        document[name] = {"dtype": dtype.code, "shape": shape, "data_offsets": (start, stop)}
    text = _to_json(document).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % DATA_ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise EncodeError(
            f"the header would take {len(text):,} bytes, over the limit of {MAX_HEADER_BYTES:,}; "
            "put long lists of numbers in a tensor, and stack small tensors into one"
        )
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def header_bytes(message: memoryview) -> bytes:
    """The JSON of a message's header, not yet parsed."""
    length = int.from_bytes(message[:_LENGTH_BYTES], "little")
    present = len(message) - _LENGTH_BYTES
    if 0 < length <= present and length <= MAX_HEADER_BYTES:
        text = message[_LENGTH_BYTES : _LENGTH_BYTES + length].tobytes()
        if text.lstrip().startswith(b"{"):
            return text

    opens_as_json = bytes(message[_LENGTH_BYTES:72]).lstrip()[:1] in (b"{", b"")
    if lookalike := identify(message):
        problem = f"expected a tensorferry message, got what seems to be {lookalike}"
    elif present < 0:
        problem = f"expected at least {_LENGTH_BYTES} bytes, got {len(message)}"
    elif opens_as_json and 0 < length <= MAX_HEADER_BYTES:
        problem = (
            f"the message is cut short: expected {_LENGTH_BYTES + length:,} bytes "
            f"for the header alone, got {len(message):,}"
        )
    elif opens_as_json and 0 < length < 2**32:
        problem = f"the header claims {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
    else:
        problem = (
            f"expected a tensorferry message, got {len(message):,} bytes with no header "
            f"(they start {message[:8].hex(' ')}); bare tensor bytes carry no shape or dtype, "
            "so send tensorferry.encode(tensor)"
        )
    raise DecodeError(problem)


def parse_header(text: bytes) -> Header:
    document = _from_json(text, "the header")
    fields = _our_fields(document.pop(METADATA, None))
    entries = {name: _parse_entry(name, entry) for name, entry in document.items()}

    covered = 0
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].stop)):
        if entry.start != covered:
            raise DecodeError(
                f"tensor {quoted(name)}: expected it to start at byte {covered:,}, got "
                f"{entry.start:,}; tensors may neither overlap nor leave holes"
            )
        covered = entry.stop
    data_start = _LENGTH_BYTES + len(text)
    is_lone = len(entries) == 1 and fields.get("value") == {"tensor": BARE_NAME}
    lone = entries.get(BARE_NAME) if is_lone else None
    return Header(entries, fields, data_start, data_start + covered, lone)


def has_strides(shape: Iterable[int], dtype: DType) -> bool:
    """Whether the shape's strides fit in int64. Even an empty tensor has strides."""
    return math.prod(size or 1 for size in shape) * dtype.width <= _MAX_INT64


def _our_fields(metadata: object) -> dict[str, Any]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise DecodeError(f"expected {METADATA} to be an object of strings")
    if _OUR_KEY not in metadata:
        return {}
    fields = _from_json(metadata[_OUR_KEY].encode(errors="surrogatepass"), "the metadata")
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise DecodeError(f"expected a format version of 1 or more, got {quoted(version)}")
    if version > VERSION:
        raise DecodeError(
            f"the message is in format version {str(version)[:20]}, and this tensorferry reads "
            f"up to version {VERSION}; upgrade tensorferry on this side"
        )
    return fields


def _parse_entry(name: str, entry: object) -> Entry:
    def refuse(problem: str) -> DecodeError:
        return DecodeError(f"tensor {quoted(name)}: {problem}")

    if not isinstance(entry, dict):
        raise refuse("expected an object with dtype, shape and data_offsets")
    code = entry.get("dtype")
    shape = entry.get("shape")
    offsets = entry.get("data_offsets")
    if not isinstance(code, str) or code not in BY_CODE:
        raise refuse(f"expected one of the dtypes {', '.join(BY_CODE)}, got {quoted(code)}")
    if isinstance(shape, list) and len(shape) > MAX_RANK:
        raise refuse(f"rank {len(shape):,} is over the limit of {MAX_RANK}")
    if not isinstance(shape, list) or not all(map(_is_size, shape)):
        raise refuse(f"expected a shape of sizes from 0 up, got {quoted(shape)}")
    if not isinstance(offsets, list) or len(offsets) != 2 or not all(map(_is_size, offsets)):
        raise refuse(f"expected two data_offsets from 0 up, got {quoted(offsets)}")

    dtype = BY_CODE[code]
    start, stop = offsets
    if not has_strides(shape, dtype):
        raise refuse(f"shape {shape} is too large for any tensor")
    expected = math.prod(shape) * dtype.width
    if stop - start != expected:
        raise refuse(f"expected {expected:,} bytes for {dtype.name} {shape}, got {stop - start:,}")
    return Entry(dtype, tuple(shape), start, stop)


def _is_size(number: object) -> bool:
    return type(number) is int and 0 <= number <= _MAX_INT64


def without_duplicates(pairs: list[tuple[str, Any]], whole: str = "the header") -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DecodeError(f"{whole} has the key {quoted(key)} more than once")
    return result


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode
_parse = json.JSONDecoder(
    object_pairs_hook=without_duplicates, parse_constant=_refuse_constant
).decode


def _from_json(text: bytes, what: str) -> dict[str, Any]:
    try:
        document = _parse(text.decode())
    except ValueError as error:
        raise DecodeError(f"{what} is not valid JSON: {error}") from None
    except RecursionError:
        raise DecodeError(f"{what} is nested past the limit of {MAX_NESTING} levels") from None
    if not isinstance(document, dict):
        raise DecodeError(f"expected {what} to be a JSON object")
    return document
