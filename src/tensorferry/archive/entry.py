"""The module that TorchServe imports, which points it to the user's handler.

TorchServe refuses a handler's file that defines more than one class, so it is given this one.
`pack` copies this file into the archive, where it may use only tensorferry's public names.
"""

import importlib
import operator
import sys
import types
from typing import Any

import torch

import tensorferry


def runtime() -> str:
    python = sys.version_info
    major, minor, *_ = torch.__version__.split(".")
    return f"Python {python.major}.{python.minor} and torch {major}.{minor}"


def entry_point(module_name: str, name: str, packed_with: str) -> dict[str, Any]:
    """What TorchServe looks for in a module: a `handle` function, or one class of its own."""
    try:
        module = importlib.import_module(module_name)
    except Exception as cause:
        if packed_with == runtime() or isinstance(cause, tensorferry.Error):
            raise
        raise tensorferry.Error(
            f"the archive was packed with {packed_with}, and this is {runtime()}. If that is the "
            "cause, serve it with those versions, or make the handler run on these. "
            f"{type(cause).__name__}: {cause}"
        ) from cause
    try:
        found = operator.attrgetter(name or "handle")(module)
    except AttributeError:
        if name:
            raise tensorferry.Error(f"{module_name}.py has no handler {name}") from None
        found = _handler_in(module)
    if not isinstance(found, type):
        return {"handle": found}
    # This class constructs the user's own. A subclass would change type(self) inside the handler.
    members = {"__module__": __name__, "__new__": lambda _: found(), "stands_for": found}
    return {"Handler": type(found.__name__, (), members)}


def _handler_in(module: types.ModuleType) -> type:
    classes = [kind for kind in vars(module).values() if isinstance(kind, type)]
    own = list(dict.fromkeys(kind for kind in classes if kind.__module__ == module.__name__))
    able = [kind for kind in own if hasattr(kind, "handle") and hasattr(kind, "initialize")]
    handlers = [kind for kind in able if not any(kind in other.__mro__[1:] for other in able)]
    if len(handlers) == 1:
        return handlers[0]
    file = f"{module.__name__}.py"
    names = ", ".join(kind.__name__ for kind in handlers or own) or "none"
    advice = f"name one as {file}:CLASS" if handlers else "subclass tensorferry.TensorHandler"
    raise tensorferry.Error(
        f"expected the handler to be exactly one class in {file}, got {names}; {advice}"
    )
