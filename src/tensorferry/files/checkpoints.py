"""`torch.save` files, read only as far as they hold plain tensors."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import Error


def read_checkpoint(path: Path) -> Any:
    """The tensors in the file, mapped rather than read where the format allows."""
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise Error(
            f"{path} is a pickle of Python objects{f' ({named[1]})' if named else ''}, as "
            "torch.save(model) writes. Loading it would run code and need the classes' source, so "
            "it was not loaded. Save model.state_dict() and give it with the class's .py file, "
            "or pass the module itself to tensorferry.pack"
        ) from None
    except (RuntimeError, EOFError) as error:
        raise Error(f"{path} is a damaged torch.save file: {error}") from None
