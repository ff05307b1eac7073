"""Protocol buffers, as far as TensorFlow's, TorchServe's and Triton's messages need.

A worker has no protobuf package. NumPy is imported late, so that `tensorferry health` starts fast.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Union

from tensorferry.errors import DecodeError
from tensorferry.interop.bounds import Budget

if TYPE_CHECKING:
    import numpy as np

_VARINT = 0
_FIXED64 = 1
SIZED = 2
_FIXED32 = 5
_FIXED_WIDTHS = {_FIXED64: 8, _FIXED32: 4}
_SHORT_SIZED_TAGS = frozenset(number << 3 | SIZED for number in range(1, 16))
_MAX_VARINT_BYTES = 10
_PACKED_BYTES_PER_ITEM = 32  # NumPy reads about this many in the time that one field takes

Piece = Union[bytes, memoryview]
Schema = Mapping[str, Union[int, tuple[int, Any]]]
"""Each field's number by its name. A message's comes with its schema, an enum's with its values."""


class ProtoFields:
    """One message's fields by number. Those that nobody asks for are ignored."""

    def __init__(self, data: memoryview, budget: Budget) -> None:
        self._data = data
        self.budget = budget
        self._found: dict[int, list[tuple[int, int, int]]] = {}  # wire type, start, end
        budget.take_items()
        for number, kind, start, end in field_spans(data):
            budget.take_items()
            self._found.setdefault(number, []).append((kind, start, end))

    def __contains__(self, number: int) -> bool:
        return number in self._found

    def integer(self, number: int) -> int:
        found = self._of_kind(number, _VARINT)
        value = read_varint(found[-1], 0)[0] if found else 0
        return value - 2**64 if value >= 2**63 else value

    def integers(self, number: int) -> list[int]:
        """A few repeated integers, packed or not. `varints` is faster for many."""
        data = _joined(self._of_kind(number, SIZED, _VARINT))
        self.budget.take_items(len(data))
        values = []
        end = 0
        while end < len(data):
            value, end = read_varint(data, end)
            values.append(value - 2**64 if value >= 2**63 else value)
        return values

    def double(self, number: int) -> float:
        found = self._of_kind(number, _FIXED64)
        return float(struct.unpack("<d", found[-1])[0]) if found else 0.0

    def blobs(self, number: int) -> list[memoryview]:
        return self._of_kind(number, SIZED)

    def blob(self, number: int) -> memoryview:
        found = self.blobs(number)
        return found[-1] if found else memoryview(b"")

    def texts(self, number: int) -> list[str]:
        try:
            return [str(blob, "utf-8") for blob in self.blobs(number)]
        except UnicodeDecodeError:
            raise DecodeError(f"expected UTF-8 text in protobuf field {number}") from None

    def text(self, number: int) -> str:
        return ["", *self.texts(number)][-1]

    def message(self, number: int) -> ProtoFields:
        """If the field occurs more than once, its parts are merged, as protobuf specifies."""
        return ProtoFields(_joined(self.blobs(number)), self.budget)

    def messages(self, number: int) -> list[ProtoFields]:
        return [ProtoFields(blob, self.budget) for blob in self.blobs(number)]

    def mapping(self, number: int) -> dict[str, ProtoFields]:
        return {entry.text(1): entry.message(2) for entry in self.messages(number)}

    def fixed(self, number: int, width: int) -> memoryview:
        """The bytes of repeated floats or doubles, packed or not."""
        return _joined(self._of_kind(number, SIZED, _FIXED32 if width == 4 else _FIXED64))

    def varints(self, number: int) -> np.ndarray:
        """Repeated integers, packed or not."""
        import numpy as np

        octets = np.frombuffer(_joined(self._of_kind(number, SIZED, _VARINT)), np.uint8)
        self.budget.take_items(8 + len(octets) // _PACKED_BYTES_PER_ITEM)
        ends = np.flatnonzero(octets < 0x80)
        sizes = np.diff(ends, prepend=-1)
        if len(octets) and (octets[-1] >= 0x80 or sizes.max() > _MAX_VARINT_BYTES):
            raise DecodeError(f"protobuf field {number} holds a malformed integer")
        values = octets[ends].astype(np.uint64)
        longer = np.flatnonzero(sizes > 1)
        back = 1
        while len(longer):  # from each one's last byte, which is its highest, to its first
            values[longer] = values[longer] << np.uint64(7) | octets[ends[longer] - back] & 0x7F
            back += 1
            longer = longer[sizes[longer] > back]
        return values

    def _of_kind(self, number: int, *kinds: int) -> list[memoryview]:
        found = self._found.get(number, [])
        for kind, _, _ in found:
            if kind not in kinds:
                raise DecodeError(
                    f"expected wire type {kinds[0]} for protobuf field {number}, got {kind}; "
                    "this may be another kind of message"
                )
        return [self._data[start:end] for _, start, end in found]


def field_spans(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number and wire type, and where its value starts and ends."""
    end = 0
    total = len(data)
    while end < total:
        tag = data[end]
        start = end + 2
        size = data[end + 1] if start <= total else 0
        if tag in _SHORT_SIZED_TAGS and size < 0x80 and start + size <= total:
            end = start + size  # the usual field, whose tag and size take a byte each
            yield tag >> 3, SIZED, start, end
            continue
        tag, start = read_varint(data, end)
        number = tag >> 3
        kind = tag & 7
        if number and kind == SIZED:
            size, start = read_varint(data, start)
            end = start + size
        elif number and kind == _VARINT:
            _, end = read_varint(data, start)
        elif number and kind in _FIXED_WIDTHS:
            end = start + _FIXED_WIDTHS[kind]
        else:
            raise DecodeError(f"expected a protobuf field at byte {end:,}, got tag {tag:#x}")
        if end > total:
            raise DecodeError(
                f"protobuf field {number} is cut short: expected {end - start:,} bytes, "
                f"got {total - start:,}"
            )
        yield number, kind, start, end


def read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    shift = 0
    for byte in data[start : start + _MAX_VARINT_BYTES]:
        if byte < 0x80:
            return (value | byte << shift) & 2**64 - 1, start + shift // 7 + 1
        value |= (byte & 0x7F) << shift
        shift += 7
    raise DecodeError(f"the protobuf integer at byte {start:,} is cut short or too long")


def write_message(schema: Schema, document: Mapping[str, Any]) -> bytes:
    """A small message of texts, integers and messages. What the schema lacks is left out."""
    pieces: list[Piece] = []
    for name, field in schema.items():
        number, inner = (field, {}) if isinstance(field, int) else field
        value = document.get(name)
        if isinstance(value, list) and value and isinstance(value[0], int):
            pieces += sized_field(number, _varints(*(each % 2**64 for each in value)))
        elif isinstance(value, (list, dict)):
            for each in value if isinstance(value, list) else [value]:
                data = write_message(inner, each) if isinstance(each, dict) else each.encode()
                pieces += sized_field(number, data)
        elif isinstance(value, str) and value and not inner:
            pieces += sized_field(number, value.encode())
        elif value:
            pieces.append(integer_field(number, inner[value] if inner else value))
    return b"".join(pieces)


def integer_field(number: int, value: int) -> bytes:
    """A zero is left out, as protobuf does by default."""
    return _varints(number << 3 | _VARINT, value) if value else b""


def sized_field(number: int, *pieces: Piece) -> list[Piece]:
    """Returns pieces, so that a large tensor is not copied at each level of nesting."""
    return [sized_prefix(number, sum(map(len, pieces))), *pieces]


@functools.lru_cache(256)
def sized_prefix(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a field."""
    return _varints(number << 3 | SIZED, size)


def _varints(*values: int) -> bytes:
    octets = bytearray()
    for value in values:
        while value >= 0x80:
            octets.append(value & 0x7F | 0x80)
            value >>= 7
        octets.append(value)
    return bytes(octets)


def _joined(parts: list[memoryview]) -> memoryview:
    return memoryview(parts[0] if len(parts) == 1 else b"".join(parts))
