"""A request's value, from a file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from tensorferry.errors import DecodeError, Error
from tensorferry.formats.checkpoints import read_checkpoint
from tensorferry.wire.decoder import decode

_ENCODED_MEDIA = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"fLaC", b"OggS", b"ID3")


def read_value_file(path: Path) -> Any:
    """A message or safetensors, .npy, .npz or torch.save tensors; an image or a sound as bytes."""
    try:
        with path.open("rb") as file:
            head = file.read(512)
        is_message = head[4:9] == b"\0\0\0\0{"
        if head.startswith(_ENCODED_MEDIA) and not is_message:
            return path.read_bytes()
        if head.startswith(b"\x93NUMPY"):
            return np.load(path, allow_pickle=False)
        if head.startswith(b"PK\x03\x04") and b".npy" in head:
            with np.load(path, allow_pickle=False) as arrays:
                return dict(arrays)
        if head.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):
            return read_checkpoint(path)
        return decode(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DecodeError(f"{path}: {error}") from None
