"""Chooses the name and format of a command's output, and writes it safely."""

from __future__ import annotations

import os
import shutil
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

from tensorferry.cli.folders import Source
from tensorferry.errors import Error, printable, quoted
from tensorferry.files.detect import Format
from tensorferry.interop.bounds import within

BY_ENDING = {
    ".safetensors": Format.SAFETENSORS,
    ".npy": Format.NPY,
    ".npz": Format.NPZ,
    ".pt": Format.TORCH,
    ".pth": Format.TORCH,
    ".pb": Format.TENSOR_PROTO,
    ".json": Format.LIST_TEXT,
    ".tfrecord": Format.WARMUP,
    "tf_serving_warmup_requests": Format.WARMUP,
}
_PNG = "png"
_KINDS = {end: kind.value for end, kind in BY_ENDING.items() if kind is not Format.WARMUP}
_KINDS[".png"] = _PNG
ENDINGS = {kind: next(end for end in _KINDS if _KINDS[end] == kind) for kind in _KINDS.values()}
ENDINGS[Format.TRITON_RESPONSE.value] = ".bin"
_RAW_ENDING = ".reply"


def replace_file(target: Path, data: bytes) -> None:
    """Write beside the target and then rename, so that a failure leaves the old one whole."""
    # Path.exists would raise on a name that is too long.
    if os.path.exists(target) and not target.is_file():  # noqa: PTH110
        raise Error(f"expected an ordinary file to write, got {printable(str(target))}")
    real = Path(os.path.realpath(target))  # a link stays a link
    try:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=real.parent) as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if real.exists():
                shutil.copymode(real, draft)
            draft.replace(real)
    except OSError as error:
        raise Error(f"cannot write {printable(str(target))}: {error.strerror}") from None


class Destination:
    """Where predict's answers go: one file, or a folder with a file for each answer.

    The path is checked before anything is sent, so that a mistake wastes no requests. With `raw`,
    any file name is accepted, as a reply may be in any format.
    """

    def __init__(
        self,
        output: str,
        to: str | None,
        sources: list[Source],
        named: list[Path],
        *,
        raw: bool = False,
    ) -> None:
        files = [source.path for source in sources]
        self._path = Path(output)
        self._shown = printable(output)
        self._inputs = set(map(_identity, files + named))
        self._taken: set[str] = set()
        self._tries: Counter[str] = Counter()
        by_name = _KINDS.get(self._path.suffix.lower())
        is_folder = output.endswith(os.sep) or os.path.isdir(output)  # noqa: PTH112
        self._is_folder = is_folder or len(files) > 1 or any(each.name for each in sources)
        self._kind = to or (None if self._is_folder else by_name) or Format.SAFETENSORS.value
        self.is_format_given = to is not None
        self._ending = _RAW_ENDING if raw and not to else ENDINGS[self._kind]
        if not is_folder:
            self._check_name(to, by_name, len(files), raw)
        # Names are assigned in advance, so that they do not depend on which files fail.
        stems = [str(name or _stem(path)) for path, name, _ in sources or [Source(named[0])]]
        self._targets = [self._claim(stem) for stem in stems]

    def target(self, file: int, record: int | None) -> Path:
        """The path for the answer to the input file at that index, or to one of its records."""
        if record is None:
            return self._targets[file]
        if not self._is_folder:
            raise self._not_a_folder("a file of several requests")
        whole = self._targets[file]
        return self._claim(f"{whole.relative_to(self._path).with_suffix('')}-record-{record}")

    def save(self, value: Any, target: Path, model: str) -> str:
        """Returns a line that says what was saved."""
        with within(f"cannot write {printable(str(target))}"):
            data, what = self._written(value, model)
        return self.save_bytes(data, target, what)

    def save_bytes(self, data: bytes, target: Path, what: str) -> str:
        with within(f"cannot write {printable(str(target))}"):
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise Error(f"{error.strerror}: {printable(str(target.parent))}") from None
        replace_file(target, data)
        return f"saved {target}: {what}, {len(data):,} bytes"

    def _written(self, value: Any, model: str) -> tuple[bytes, str]:
        from tensorferry.files.pictures import draw
        from tensorferry.files.readers import Record
        from tensorferry.files.text.list_text import write_list_text
        from tensorferry.files.writers import write_checked

        if self._kind == _PNG:
            return draw(value)
        if self._kind == Format.LIST_TEXT:  # JSON has no dtypes, so skip the round-trip check
            return write_list_text(value), self._kind
        return write_checked(Format(self._kind), [Record(value, {"model": model})])[0], self._kind

    def _check_name(self, to: str | None, by_name: str | None, count: int, raw: bool) -> None:
        if self._is_folder:
            if by_name or os.path.lexists(self._path):
                raise self._not_a_folder(f"{count:,} files" if count > 1 else "a folder")
        elif _identity(self._path) in self._inputs:
            raise Error(f"expected a new file for --output, got the input {self._shown}")
        elif not (to or by_name or raw):
            raise Error(
                f"expected an --output that ends in {', '.join(_KINDS)}, got "
                f"{quoted(self._path.name)}; name the format with --to, or end a folder in /"
            )
        elif to and by_name and to != by_name:
            raise Error(f"--to says {to}, but the name {self._shown} says {by_name}; change one")

    def _not_a_folder(self, what: str) -> Error:
        return Error(
            f"expected a folder as the --output for {what}, got {self._shown}; "
            "give one such as answers/, and the format with --to"
        )

    def _claim(self, stem: str) -> Path:
        if not self._is_folder:
            return self._path
        while True:
            self._tries[stem] += 1
            number = f"-{self._tries[stem]}" if self._tries[stem] > 1 else ""
            path = self._path / f"{stem}{number}{self._ending}"
            if _folded(path) not in self._taken and _identity(path) not in self._inputs:
                self._taken.add(_folded(path))
                return path


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _folded(path: Path) -> str:
    """Some file systems ignore letter case and Unicode normalization."""
    return unicodedata.normalize("NFC", os.path.realpath(path)).casefold()


def _identity(path: Path) -> object:
    """The same for every name and link of one file."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
