"""Writing files, for the commands that do."""

import os
import secrets
import shutil
from pathlib import Path

from tensorferry.errors import Error, printable
from tensorferry.files.detect import Format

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


def replace_file(target: Path, data: bytes) -> None:
    """Write beside the target and then rename, so that a failure leaves the old one whole."""
    if target.exists() and not target.is_file():
        raise Error(f"expected an ordinary file to write, got {printable(str(target))}")
    real = Path(os.path.realpath(target))  # a link stays a link
    draft = real.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        try:
            with draft.open("xb") as file:
                if real.exists():
                    shutil.copymode(real, draft)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {printable(str(target))}: {error.strerror}") from None
