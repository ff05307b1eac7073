"""Values from a file, in whatever format it is."""

import os
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error, printable
from tensorferry.files.detect import Format, is_archive, opened
from tensorferry.files.fitting import USUAL_DECIMALS
from tensorferry.files.readers import Contents, packed_examples, read_contents, too_large
from tensorferry.interop.bounds import MAX_FILE_BYTES, within
from tensorferry.wire.header import BARE_NAME


def read_file(path: Path, decimals: torch.dtype | None = None) -> Contents:
    """Of a model archive, this is its packed examples."""
    if is_archive(path):
        with opened(path) as file:
            return Contents(Format.ARCHIVE, packed_examples(file), os.fstat(file.fileno()).st_size)
    data = read_bytes(path)
    with within(printable(str(path))):
        return read_contents(data, decimals=decimals)


def read_bytes(path: Path) -> bytes:
    with opened(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_FILE_BYTES:
            raise too_large(f"{size:,}")
        if size:
            return file.read(size)
        data = bytearray()  # a pipe, which does not say how long it is
        while piece := file.read(2**20):
            data += piece
            if len(data) > MAX_FILE_BYTES:
                raise too_large("more")
        return bytes(data)


def read_examples(path: Path) -> list[Any]:
    """The requests in a file, as a handler would get them. An image or a sound stays bytes."""
    values = [bare(record.value) for record in read_file(path, USUAL_DECIMALS).records]
    if not values:
        raise Error(f"expected an example in {path}, got none")
    return values


def read_value_file(path: Path) -> Any:
    """The one value in a file."""
    records = read_file(path).records
    if len(records) != 1:
        raise Error(
            f"expected one value in {path}, got {len(records):,}; "
            "tensorferry convert --record takes one out"
        )
    return records[0].value


def bare(value: Any) -> Any:
    """Formats that need a name give a lone tensor the name that a message gives it."""
    return value[BARE_NAME] if isinstance(value, dict) and list(value) == [BARE_NAME] else value
