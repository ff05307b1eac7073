"""Where a worker could import something from."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
import sysconfig
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


def is_installed(module_name: str) -> bool:
    """Whether the module is part of Python or of an installed package, and not a user's file."""
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")
    if module_name.partition(".")[0] == "tensorferry" or module_name in sys.builtin_module_names:
        return True
    if not isinstance(file, str) or module_name == "__main__":
        return False
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return in_packages or file.startswith(_STANDARD_LIBRARY)


def import_path(value: Any) -> tuple[str, str] | None:
    """The module and name to import it by, from the outermost package that exports it."""
    home = getattr(value, "__module__", None)
    # On Python 3.9, typing's aliases have only _name.
    name = getattr(value, "__name__", None) or getattr(value, "_name", None)
    if home == "__main__":
        return None
    if isinstance(home, str) and isinstance(name, str):
        for path in itertools.accumulate(home.split("."), "{}.{}".format):
            module = sys.modules.get(path)
            if getattr(module, "__spec__", None) and getattr(module, name, None) is value:
                return path, name
    is_from_library = isinstance(value, FunctionType) and is_installed(home or "")
    is_compiled = inspect.isbuiltin(value) or isinstance(value, np.ufunc)
    return _search_modules(value) if is_from_library or is_compiled else None


def _search_modules(value: Any) -> tuple[str, str] | None:
    """Find a function whose own module and name are not its public ones, such as torch's gelu."""
    found = [
        (path, name)
        for path, module in list(sys.modules.items())
        if not any(part.startswith("_") for part in path.split("."))
        for name, member in list(getattr(module, "__dict__", {}).items())
        if member is value and not name.startswith("_") and is_installed(path)
    ]
    # Prefer the function's own library: the server may lack another one that re-exports it.
    home = str(getattr(value, "__module__", None) or type(getattr(value, "__self__", value)))
    return min(found, key=lambda at: (at[0].split(".")[0] not in home, len(at[0])), default=None)
