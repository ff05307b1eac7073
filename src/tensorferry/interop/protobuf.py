"""Protocol buffers, as far as TensorFlow's messages need. A worker has no protobuf package."""

import numpy as np
from numpy.typing import NDArray

from tensorferry.errors import DecodeError
from tensorferry.interop.bounds import Budget

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FIXED_WIDTHS = {_FIXED64: 8, _FIXED32: 4}
_MAX_VARINT_BYTES = 10
_PACKED_BYTES_PER_ITEM = 32  # NumPy reads about this many in the time that one field takes

Piece = bytes | memoryview


class Fields:
    """One message's fields by number. Those that nobody asks for are ignored."""

    def __init__(self, data: memoryview, budget: Budget) -> None:
        self._data = data
        self._budget = budget
        self._found: dict[int, list[tuple[int, int, int]]] = {}  # wire type, start, end
        budget.take_items()
        end = 0
        while end < len(data):
            budget.take_items()
            tag, start = read_varint(data, end)
            number, kind = tag >> 3, tag & 7
            if not number or kind not in (_VARINT, _SIZED, *_FIXED_WIDTHS):
                raise DecodeError(f"expected a protobuf field at byte {end:,}, got tag {tag:#x}")
            if kind == _SIZED:
                size, start = read_varint(data, start)
                end = start + size
            elif kind == _VARINT:
                _, end = read_varint(data, start)
            else:
                end = start + _FIXED_WIDTHS[kind]
            if end > len(data):
                raise DecodeError(
                    f"protobuf field {number} is cut short: expected {end - start:,} bytes, "
                    f"got {len(data) - start:,}"
                )
            self._found.setdefault(number, []).append((kind, start, end))

    def __contains__(self, number: int) -> bool:
        return number in self._found

    def integer(self, number: int) -> int:
        found = self._of_kind(number, _VARINT)
        value = read_varint(found[-1], 0)[0] if found else 0
        return value - 2**64 if value >= 2**63 else value

    def blobs(self, number: int) -> list[memoryview]:
        return self._of_kind(number, _SIZED)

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

    def message(self, number: int) -> "Fields":
        """If the field comes more than once, its parts merge, as protobuf has it."""
        return Fields(_joined(self.blobs(number)), self._budget)

    def messages(self, number: int) -> list["Fields"]:
        return [Fields(blob, self._budget) for blob in self.blobs(number)]

    def mapping(self, number: int) -> dict[str, "Fields"]:
        return {entry.text(1): entry.message(2) for entry in self.messages(number)}

    def fixed(self, number: int, width: int) -> memoryview:
        """The bytes of repeated floats or doubles, packed or not."""
        return _joined(self._of_kind(number, _SIZED, _FIXED32 if width == 4 else _FIXED64))

    def varints(self, number: int) -> NDArray[np.uint64]:
        """Repeated integers, packed or not."""
        octets = np.frombuffer(_joined(self._of_kind(number, _SIZED, _VARINT)), np.uint8)
        self._budget.take_items(8 + len(octets) // _PACKED_BYTES_PER_ITEM)
        ends = np.flatnonzero(octets < 0x80)
        sizes = np.diff(ends, prepend=-1)
        if len(octets) and (octets[-1] >= 0x80 or sizes.max() > _MAX_VARINT_BYTES):
            raise DecodeError(f"protobuf field {number} holds a malformed integer")
        values = octets[ends].astype(np.uint64)
        longer, back = np.flatnonzero(sizes > 1), 1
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


def read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    if start < len(data) and data[start] < 0x80:
        return data[start], start + 1
    value = 0
    for index, byte in enumerate(data[start : start + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value % 2**64, start + index + 1
    raise DecodeError(f"the protobuf integer at byte {start:,} is cut short or too long")


def integer_field(number: int, value: int) -> bytes:
    """Zero is left out, as protobuf leaves it."""
    return _varint(number << 3 | _VARINT) + _varint(value) if value else b""


def sized_field(number: int, *pieces: Piece) -> list[Piece]:
    """In pieces, so that nesting does not copy a large tensor again and again."""
    return [_varint(number << 3 | _SIZED) + _varint(sum(map(len, pieces))), *pieces]


def _varint(value: int) -> bytes:
    octets = bytearray()
    while value >= 0x80:
        octets.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*octets, value])


def _joined(parts: list[memoryview]) -> memoryview:
    return memoryview(parts[0] if len(parts) == 1 else b"".join(parts))
