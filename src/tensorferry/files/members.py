"""The files in a model archive, in each of the archiver's formats: zip, tar.gz and a folder."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, BinaryIO, NamedTuple, cast

from tensorferry.errors import DecodeError, printable, quoted
from tensorferry.files import disk
from tensorferry.interop.bounds import within
from tensorferry.wire.lookalikes import FileKind

MANIFEST = "MAR-INF/MANIFEST.json"
NOT_WHOLE = "not a whole model archive, such as tensorferry pack makes"

_PIECE_BYTES = 2**20
_KEPT_BYTES = 2**24  # of a tar's small files, as going back for one inflates all before it again
_DAMAGED_TAR = "it is a damaged tar.gz file, perhaps not copied whole"


class Member(NamedTuple):
    name: str
    size: int
    crc: int


class Members(abc.ABC):
    listing: list[Member]  # in the order in which they are stored

    @abc.abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    def read(self, name: str) -> bytes:
        with disk.parsing(f"{quoted(name)} cannot be read"):
            disk.check_size({member.name: member.size for member in self.listing}[name])
            with self.open(name) as file:
                return file.read()

    def extract(self, folder: Path, names: Iterable[str] | None) -> None:
        wanted = None if names is None else set(names)
        for member in self.listing:
            if wanted is None or member.name in wanted:
                target = folder / member.name
                target.parent.mkdir(parents=True, exist_ok=True)
                with self.open(member.name) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file, _PIECE_BYTES)


class Zip(Members):
    def __init__(self, file: BinaryIO) -> None:
        self._zip = disk.open_zip(file)
        self.listing = [Member(m.filename, m.file_size, m.CRC) for m in self._zip.infolist()]

    def open(self, name: str) -> IO[bytes]:
        return self._zip.open(name)

    def read(self, name: str) -> bytes:
        return disk.read_members(self._zip, [name])[name]

    def extract(self, folder: Path, names: Iterable[str] | None) -> None:
        self._zip.extractall(folder, names)  # which keeps every path inside the folder


class _Tar(Members):
    """The archiver puts everything in a folder with the model's name. That is left out here."""

    def __init__(self, file: BinaryIO) -> None:
        self._kept: dict[tarfile.TarInfo, bytes] = {}
        self._room = _KEPT_BYTES
        with disk.parsing(_DAMAGED_TAR):
            self._tar = tarfile.open(fileobj=file, mode="r:gz")  # noqa: SIM115
            crcs = {entry: self._crc(entry) for entry in self._tar if _is_plain(entry)}
            while self._tar.fileobj.read(_PIECE_BYTES):  # gzip checks its own CRC at the end
                pass
        paths = {str(PurePosixPath(entry.name)): entry for entry in crcs}
        nested = (path for path in paths if path.partition("/")[2] == MANIFEST)
        top = "" if MANIFEST in paths else next(nested, "").removesuffix(MANIFEST)
        if any(entry.name.endswith(MANIFEST) for entry in self._tar):
            for entry in self._tar:
                _check_entry(entry)
        else:  # it is no model, so what else it holds is no fault
            paths = {}
        self._entries = {p.removeprefix(top): e for p, e in paths.items() if p.startswith(top)}
        self.listing = [Member(name, e.size, crcs[e]) for name, e in self._entries.items()]

    def open(self, name: str) -> IO[bytes]:
        return self._opened(self._entries[name])

    def read(self, name: str) -> bytes:
        entry = self._entries.get(name)
        return self._kept[entry] if entry in self._kept else super().read(name)

    def _opened(self, entry: tarfile.TarInfo) -> IO[bytes]:
        return cast(IO[bytes], self._tar.extractfile(entry))  # a plain file has contents

    def _crc(self, entry: tarfile.TarInfo) -> int:
        with self._opened(entry) as file:
            if entry.size > min(self._room, _PIECE_BYTES):
                return _crc_of(file)
            self._room -= entry.size
            self._kept[entry] = file.read()
            return zlib.crc32(self._kept[entry])


class _Folder(Members):
    """Links are followed, as large weights are often linked into such a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with disk.parsing("it cannot be read"):
            self.listing = list(map(self._member, _files_under(folder, ())))

    def open(self, name: str) -> IO[bytes]:
        return (self._folder / name).open("rb")

    def _member(self, path: Path) -> Member:
        name = path.relative_to(self._folder).as_posix()
        if not path.is_file():
            raise DecodeError(f"expected {quoted(name)} to be a file, or a link to one")
        with path.open("rb") as file:
            return Member(name, path.stat().st_size, _crc_of(file))


@contextlib.contextmanager
def members_of(path: Path) -> Iterator[Members]:
    """Puts the archive's path in front of any error that is raised in the block."""
    if path.is_dir():
        with within(printable(str(path))):
            if (top := top_folder(path)) is None:
                raise DecodeError(f"it has no {MANIFEST}. If it is a model, pack it first")
            yield _Folder(top)
        return
    with disk.opened(path) as file:
        with within(NOT_WHOLE):
            members = _Tar(file) if _is_gzip(file) else Zip(file)
        yield members


def top_folder(folder: Path) -> Path | None:
    """Where an unpacked archive's manifest is. TorchServe also looks in a sole subfolder."""
    with contextlib.suppress(OSError):
        inside = list(folder.iterdir())
        for top in [folder, *inside] if len(inside) == 1 else [folder]:
            if (top / MANIFEST).is_file():
                return top
    return None


def is_tar_gz(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    not_tar = contextlib.suppress(tarfile.TarError, zlib.error, EOFError)
    with disk.opened(path) as file, not_tar, tarfile.open(fileobj=file, mode="r:gz") as tar:
        return tar.next() is not None
    return False


def _is_gzip(file: BinaryIO) -> bool:
    return FileKind.GZIP.magic.match(os.pread(file.fileno(), 16, 0)) is not None


def _is_plain(entry: tarfile.TarInfo) -> bool:
    return entry.isreg() and not entry.issparse()


def _check_entry(entry: tarfile.TarInfo) -> None:
    if entry.isdir():  # which is never unpacked
        return
    name = quoted(entry.name)
    if not _is_plain(entry):
        raise DecodeError(f"expected {name} to be a plain file, and not a link or the like")
    path = PurePosixPath(entry.name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise DecodeError(f"expected the path {name} to stay inside the archive")


def _files_under(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:
        raise DecodeError(f"{printable(str(folder))} is a link to a folder that holds it")
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif path.name != "__pycache__":  # TorchServe runs such a folder in place
            yield from _files_under(path, (*above, folder.resolve()))


def _crc_of(file: IO[bytes]) -> int:
    crc = 0
    for piece in iter(functools.partial(file.read, _PIECE_BYTES), b""):
        crc = zlib.crc32(piece, crc)
    return crc
