"""Loads a handler class that was defined in a script or a notebook.

`pack` copies this file into the archive, where it may use only tensorferry's public names.
"""

import importlib
import pickle
import sys
from pathlib import Path
from typing import Any

import tensorferry


class Unpickler(pickle.Unpickler):
    def persistent_load(self, variable: tuple[str, str]) -> Any:
        module, name = variable
        return getattr(importlib.import_module(module), name)


def unpickle(python: str, submodules: list[str]) -> Any:
    """The pickle holds bytecode, which could crash another Python or do something else there."""
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    if running != python:
        raise tensorferry.Error(
            f"the handler was packed as bytecode for Python {python}, and this is Python "
            f"{running}. Serve it with Python {python}, or put the handler in a .py file and "
            "pack that"
        )
    for name in submodules:
        importlib.import_module(name)
    with Path(__file__).with_suffix(".pkl").open("rb") as file:
        return Unpickler(file).load()
