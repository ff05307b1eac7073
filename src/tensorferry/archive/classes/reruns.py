"""Runs the user's modules again from their files, to see them as a worker would."""

from __future__ import annotations

import builtins
import importlib.util
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from tensorferry.archive.classes.imports import import_path, is_installed
from tensorferry.archive.progress import say
from tensorferry.runner import causes

ABSENT = object()


class Reruns:
    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def definition(self, thing: Any) -> Any:
        """The class or function as its rerun module defines it. Other values are unchanged."""
        path = import_path(thing) if isinstance(thing, (type, FunctionType)) else None
        home = sys.modules.get(thing.__module__) if path else None
        if path is None or home is None or (again := self.module(home)) is home:
            return thing
        return vars(again).get(path[1], ABSENT)

    def module(self, live: ModuleType) -> ModuleType:
        """A fresh copy of the module, or `live` itself if it is installed or fails to rerun."""
        name = live.__name__
        if name not in self._modules:
            self._modules[name] = live
            if _folder_of(live) and not is_installed(name):
                self._run(live)
        return self._modules[name]

    def _run(self, live: ModuleType) -> None:
        def import_(*arguments: Any, **keywords: Any) -> ModuleType:
            found = builtins.__import__(*arguments, **keywords)
            return self.module(found) if _folder_of(found) == _folder_of(live) else found

        # An import sets a submodule as an attribute of the live package, and not of this copy.
        def submodule(name: str) -> ModuleType:
            if f"{live.__name__}.{name}" not in sys.modules:
                raise AttributeError(name)
            return self.module(sys.modules[f"{live.__name__}.{name}"])

        assert live.__spec__ is not None
        again = self._modules[live.__name__] = importlib.util.module_from_spec(live.__spec__)
        vars(again)["__builtins__"] = {**vars(builtins), "__import__": import_}
        vars(again)["__getattr__"] = submodule
        if not live.__spec__.has_location:  # a package with no __init__.py
            return
        file, listed = Path(str(live.__spec__.origin)), sys.modules.get(live.__name__, live)
        try:
            exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(again))
        except (Exception, SystemExit) as error:  # such as registering an operator twice
            self._modules[live.__name__] = live
            say(
                f"warning: a worker gets {file.name} as it is on disk, without any change that "
                "this program made to it. pack ran the file again to look for such changes, and "
                f"that failed: {causes.summary(error)}"
            )
        finally:
            sys.modules[live.__name__] = listed  # a lazy module replaces its own entry


def _folder_of(module: ModuleType) -> Path | None:
    """The entry of `sys.path` under which the module's source lies."""
    spec = getattr(module, "__spec__", None)
    if spec is None or module.__name__ == "__main__":
        return None
    if spec.has_location and not str(spec.origin).endswith(".py"):
        return None
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    parents = [*Path(next(iter(places), "")).parents]
    return next(iter(parents[spec.name.count(".") :]), None)
