"""Shared by all readers of local files: opening, error messages, and the size limit."""

from __future__ import annotations

import contextlib
import json
import os
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tensorferry.errors import DecodeError, Error, TooLarge, printable, quoted
from tensorferry.interop.bounds import Budget, within
from tensorferry.wire.header import MAX_NESTING
from tensorferry.wire.trees import CONTAINERS, children

MAX_FILE_BYTES = 2**31  # of a file, and also of what it unpacks to

_PART_BYTES = 64  # about the memory of an empty Python list or string


class FileBudget(Budget):
    """A `Budget` of MAX_FILE_BYTES, in which each list or string counts by its memory."""

    def take_bytes(self, count: int) -> None:
        self._bytes += count
        check_size(self._bytes)

    def take_items(self, count: int = 1) -> None:
        self.take_bytes(count * _PART_BYTES)


def check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise TooLarge(
            f"expected a file and what it unpacks to take at most {MAX_FILE_BYTES:,} bytes, "
            f"got {size:,} or more; split it"
        )


def check_expanded_size(value: Any) -> None:
    """Check the size that a value has once its shared parts are written out in full.

    A small pickle or YAML file can refer to one part many times, or contain itself. A key counts
    once for each part below it, as the name of every such part includes the key.
    """
    measured: dict[tuple[int, int], tuple[int, int]] = {}

    def parts_and_bytes(part: Any, depth: int) -> tuple[int, int]:
        if depth > MAX_NESTING:
            raise DecodeError(f"the value is nested past {MAX_NESTING} levels, or holds itself")
        if not isinstance(part, CONTAINERS):
            return 1, _PART_BYTES + (len(part) if isinstance(part, (str, bytes)) else 0)
        if (id(part), depth) not in measured:
            count = 1
            size = _PART_BYTES
            for key, item in children(part):
                inner_count, inner_size = parts_and_bytes(item, depth + 1)
                count += inner_count
                size += inner_size + inner_count * (len(key) if isinstance(key, str) else 1)
            measured[id(part), depth] = count, size
        return measured[id(part), depth]

    check_size(parts_and_bytes(value, 0)[1])


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open the file for reading, and put its name in front of any error raised in the block."""
    name = printable(str(path))
    try:
        with within(name), path.open("rb") as file:
            yield file
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from None


def read_whole(file: BinaryIO) -> bytes:
    if size := os.fstat(file.fileno()).st_size:
        check_size(size)
        return file.read(size)
    data = bytearray()  # a pipe does not say how long it is
    while piece := file.read(2**20):
        data += piece
        check_size(len(data))
    return bytes(data)


@contextlib.contextmanager
def parsing(problem: str) -> Iterator[None]:
    """Turn any exception into a `DecodeError`, as other libraries' parsers raise many types."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise DecodeError(f"{problem}: {printable(cause)}") from None


def unicode_text(data: bytes) -> str:
    """Decode UTF-8, -16 or -32. A code page is refused, as a wrong guess would change letters."""
    try:
        return normalize_newlines(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DecodeError(
            f"line {line:,}: expected {error.encoding.upper()} text, got the byte "
            f"0x{error.object[error.start]:02x}; save the file as UTF-8"
        ) from None


def normalize_newlines(text: str) -> str:
    # On Windows, Python's csv module can write \r\r\n, and `copy` appends a Ctrl-Z.
    return re.sub(r"\r\r?\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))


def open_zip(file: BinaryIO) -> zipfile.ZipFile:
    with parsing("it is a damaged zip file, perhaps not copied whole"):
        return zipfile.ZipFile(file)


def read_members(archive: zipfile.ZipFile, names: Collection[str]) -> dict[str, bytes]:
    members = {}
    with parsing("it is a damaged zip file"):
        check_size(sum(archive.getinfo(name).file_size for name in names))
        for member in map(archive.getinfo, names):
            # zipfile inflates bzip2 and LZMA without regard to how much was asked for.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DecodeError(f"expected {quoted(member.filename)} to be stored or deflated")
            with archive.open(member) as file:
                members[member.filename] = file.read(member.file_size + 1)
    return members
