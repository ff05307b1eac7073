"""Zip files, whose directory and members are sized up before they are read."""

import contextlib
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tensorferry.errors import DecodeError, TooLarge, printable, quoted
from tensorferry.interop.bounds import Budget

MAX_DIRECTORY_BYTES = 2**21

_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)


class Zip:
    def __init__(self, file: BinaryIO, max_directory_bytes: int = MAX_DIRECTORY_BYTES) -> None:
        size = file.seek(0, io.SEEK_END)
        capped = _Capped(file, max_directory_bytes)
        with _as_damage():
            self._zip = zipfile.ZipFile(capped)
        capped.limit = None
        members = self._zip.infolist()
        self.sizes = {member.filename: member.file_size for member in members}
        self.repeats_a_name = len(self.sizes) < len(members)
        if sum(member.compress_size for member in members) > size:
            raise DecodeError("the zip file is damaged: its members take more bytes than it has")

    def read(self, name: str, budget: Budget) -> bytes:
        if name not in self.sizes:
            raise DecodeError(f"expected a member {quoted(name)} in the zip file, found none")
        member = self._zip.getinfo(name)
        # The other methods inflate with no regard to how much was asked for.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DecodeError(
                f"expected {quoted(name)} to be stored or deflated, got zip method "
                f"{member.compress_type}; zip it again in the usual way"
            )
        budget.take_bytes(member.file_size)
        with _as_damage(), self._zip.open(member) as file:
            return file.read(member.file_size + 1)  # past the end, so that its checksum is tested


class _Capped:
    """zipfile reads the directory in one piece, and then parses it slowly, whatever its size."""

    def __init__(self, file: BinaryIO, limit: int) -> None:
        self._file = file
        self.limit: int | None = limit
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1, /) -> bytes:
        if self.limit is not None and size > self.limit:
            raise TooLarge(
                f"expected a zip directory of at most {self.limit:,} bytes, got {size:,}; "
                "use fewer members"
            )
        return self._file.read(size)


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = printable(str(error)[:200]) or "it ends early"
        raise DecodeError(f"the zip file is damaged ({cause}); was it copied whole?") from None
