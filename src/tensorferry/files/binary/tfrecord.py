"""TFRecord files: a run of records, each a u64 length and the data, with a checksum after both."""

import struct
from collections.abc import Iterable, Iterator

from tensorferry.errors import DecodeError

_HEAD = struct.Struct("<QI")
_TAIL = struct.Struct("<I")


def starts_with_record(data: bytes) -> bool:
    return data[8 : _HEAD.size] == _TAIL.pack(_checksum(data[:8]))


def read_records(data: bytes) -> Iterator[bytes]:
    position = 0
    number = 1
    while position < len(data):
        place = f"record {number}, at byte {position:,},"
        start = position + _HEAD.size
        if start > len(data):
            raise _cut_short(place, _HEAD.size + _TAIL.size, len(data) - position)
        size, checksum = _HEAD.unpack_from(data, position)
        _verify(place, "length", data[position : position + 8], checksum)
        end = start + size + _TAIL.size
        if end > len(data):
            raise _cut_short(place, end - position, len(data) - position)
        record = data[start : start + size]
        _verify(place, "data", record, *_TAIL.unpack_from(data, start + size))
        yield record
        position = end
        number = number + 1


def write_records(records: Iterable[bytes]) -> bytes:
    pieces = []
    for record in records:
        head = _HEAD.pack(len(record), _checksum(len(record).to_bytes(8, "little")))
        pieces += [head, record, _TAIL.pack(_checksum(record))]
    return b"".join(pieces)


def _verify(place: str, part: str, data: bytes, stored: int) -> None:
    if (computed := _checksum(data)) != stored:
        raise DecodeError(
            f"{place} is damaged: expected its {part} to have checksum {stored:08x}, "
            f"got {computed:08x}; copy or write the file again"
        )


def _cut_short(place: str, expected: int, got: int) -> DecodeError:
    return DecodeError(
        f"{place} is cut short: expected {expected:,} bytes, got {got:,}; "
        "copy the file again, or check that its writer was closed"
    )


def _checksum(data: bytes) -> int:
    import google_crc32c  # imported late, so that a worker does not need it

    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
