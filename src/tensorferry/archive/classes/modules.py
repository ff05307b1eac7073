"""Tells the user's code from what is installed or generated, and finds what it refers to."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from tensorferry.runner.state.uses import uses_in

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_GENERATED = ("_abc_impl", "_fields", "_field_defaults")


def is_importable(definition: Any) -> bool:
    """Whether a worker can get this class or function by its name. It cannot import a script."""
    module = sys.modules.get(definition.__module__)
    if definition.__module__ == "__main__" or getattr(module, "__spec__", None) is None:
        return False
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, definition.__qualname__.split("."), module) is definition
    return False


def is_installed(name: str) -> bool:
    """Whether the module is part of Python or of an installed package."""
    if name.partition(".")[0] == "tensorferry":
        return True
    place = "" if name == "__main__" else _place_of(name)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts)
    return in_packages or place.startswith(_STANDARD_LIBRARY)


def is_generated(name: str, member: Any) -> bool:
    """Whether Python itself adds this to a class, as with __module__ or an enum's _member_map_."""
    is_method = isinstance(member, FunctionType) and not name.startswith("__annotate")
    is_special = name.startswith("_") and name.endswith("_") and not is_method
    return is_special or name in _GENERATED or isinstance(member, MemberDescriptorType)


def variables_of(function: FunctionType) -> dict[str, Any]:
    """The globals and enclosed variables that its code names, with such as `settings.LIMIT`."""
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it has no value yet
            enclosed[name] = cell.cell_contents
    found = dict(enclosed)
    for use in uses_in(function.__code__):
        scope = function.__globals__ if use.is_global else enclosed
        for count, name in enumerate(use.names, 1):
            if name not in scope or name.startswith("__"):
                break
            value = found[".".join(use.names[:count])] = scope[name]
            scope = vars(value) if isinstance(value, ModuleType) else {}
    return found


@contextlib.contextmanager
def fresh_imports() -> Iterator[None]:
    """Within the block, an import of a user's module runs its file again.

    So does one of cloudpickle, which would otherwise hand back the classes that it pickled.
    """
    with tempfile.TemporaryDirectory() as no_bytecode:
        hidden = {name: sys.modules.pop(name) for name in _reloadable()}
        specs = {name: module.__spec__ for name, module in hidden.items()}
        finder = SimpleNamespace(find_spec=lambda name, *_: specs.get(name))
        sys.meta_path.insert(0, finder)
        # Cached bytecode would hide an edit that was made within a second of the last one.
        prefix = sys.pycache_prefix
        sys.pycache_prefix = no_bytecode
        try:
            yield
        finally:
            sys.pycache_prefix = prefix
            sys.meta_path.remove(finder)
            for name in _reloadable():
                del sys.modules[name]
            sys.modules.update(hidden)


def _reloadable() -> list[str]:
    places = {name: place for name in list(sys.modules) if (place := _place_of(name))}
    # A package with compiled code, such as a checkout of torch, cannot be imported twice.
    compiled = (name for name, place in places.items() if place.endswith(tuple(EXTENSION_SUFFIXES)))
    kept = {"__main__", "__mp_main__", *(name.partition(".")[0] for name in compiled)}
    return [
        name
        for name in places
        if (package := name.partition(".")[0]) not in kept
        and (package == "cloudpickle" or not is_installed(package))
    ]


def _place_of(name: str) -> str:
    """The module's file, or else its folder. Looks in `__dict__`, so as to wake no lazy module."""
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    return str(attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), ""))
