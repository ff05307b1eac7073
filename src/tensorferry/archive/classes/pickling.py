"""Pickles a class from a script or a notebook, with the variables that its code names.

cloudpickle does the work. What is added here keeps it from copying too much, and from changing
what the code does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import os
import random
import sys
import typing
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

import tensorferry
from tensorferry.archive.classes.modules import (
    is_generated,
    is_importable,
    is_installed,
    variables_of,
)
from tensorferry.errors import Error, quoted
from tensorferry.runner import causes

CACHED_FUNCTION: Any = type(functools.cache(len))

_FILE_IN_A_WORKER = "./packed_handler.py"  # a worker runs in the archive's folder
# A worker has to use its own objects from these modules. A copy of os.environ would hold every
# secret, and a copy of random.random would give each worker the same numbers.
_NOT_COPIED = (os, random, np.random, dataclasses)
_CONSTANT = (type(None), int, float, complex, str, bytes, tuple, frozenset)


class Pickled(NamedTuple):
    data: bytes
    variables: dict[str, Any]  # those of the user's program whose values are in `data`
    submodules: list[str]  # each needs its own import: `import PIL` does not give PIL.Image


def pickle_class(kind: type[Any]) -> Pickled:
    file = io.BytesIO()
    pickler = _Pickler(io.BytesIO())
    try:
        with _by_value_if_a_script(kind.__module__):
            pickler.dump(kind)  # which shows the modules that a worker imports
            pickler = _Pickler(file, _objects_in(pickler.imported))
            pickler.dump(kind)
    except Exception as cause:
        failing = (name for name, value in pickler.variables.items() if not _can_pickle(value))
        raise Error(
            f"the handler uses {quoted(next(failing, kind.__name__))}, which cannot be pickled "
            f"({causes.summary(cause)}). Make it in the handler's load hook, or put the handler "
            "in a .py file and pack that"
        ) from cause
    if pickler.viewed & pickler.arrays:
        raise Error(
            "the handler uses both an array and a view of it, whose copies would not share their "
            "memory. Take the view in a hook, clone it, or put the handler in a .py file"
        )
    return Pickled(file.getvalue(), pickler.variables, sorted(pickler.submodules))


@contextlib.contextmanager
def _by_value_if_a_script(name: str) -> Iterator[None]:
    """cloudpickle knows a script only as __main__, but runpy gives it other names."""
    with contextlib.ExitStack() as cleanup:
        if (module := sys.modules.get(name)) and name != "__main__" and module.__spec__ is None:
            cloudpickle.register_pickle_by_value(module)
            cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _objects_in(modules: Iterable[str]) -> dict[int, tuple[str, str]]:
    """The variables that the user's modules may change, so that a copy would go stale."""
    return {
        id(value): (module, name)
        for module in sorted(modules)
        if not is_installed(module)
        for name, value in vars(sys.modules[module]).items()
        if not name.startswith("__") and not isinstance(value, _CONSTANT) and not _is_code(value)
    }


def _can_pickle(value: Any) -> bool:
    with contextlib.suppress(Exception):
        _Pickler(io.BytesIO()).dump(value)
        return True
    return False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, by_name: Mapping[int, tuple[str, str]] = {}) -> None:
        super().__init__(file)
        self._by_name = by_name
        self.imported: set[str] = set()
        # The memory of the whole arrays that are copied, and that of the views.
        self.arrays: set[int] = set()
        self.viewed: set[int] = set()
        self.variables: dict[str, Any] = {}
        self.submodules: set[str] = set()
        self._cells: dict[int, CellType] = {}
        self._references = {
            id(value): (module, name)
            for module in _NOT_COPIED
            for name, value in vars(module).items()
            if not name.startswith("_") and not isinstance(value, ModuleType)
        }

    def persistent_id(self, value: Any) -> tuple[str, str] | None:
        return self._by_name.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        self._note_use(value)
        if id(value) in self._references:
            return getattr, self._references[id(value)]
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)  # also a subclass, as cudnn is
        if _is_public(value):  # its module's name may change in a later release
            return getattr, (tensorferry, value.__name__)
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            raise TypeError("it is an open file")  # cloudpickle would copy all that it holds
        if type(value) is torch.Tensor and _is_a_part(value):  # torch would copy the whole
            return value.clone().__reduce_ex__(self.proto)  # type: ignore[no-untyped-call]
        if isinstance(value, CACHED_FUNCTION) and not is_importable(value):
            return functools.lru_cache(**value.cache_parameters()), (value.__wrapped__,)
        if type(value) is functools.cached_property:
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is weakref.WeakKeyDictionary:  # functools.singledispatch has one
            return weakref.WeakKeyDictionary, (dict(value),)

        recipe = super().reducer_override(value)
        if recipe is NotImplemented or len(recipe) == 2:  # it is pickled by its name
            return recipe
        if isinstance(value, FunctionType):
            return self._amend_function(value, *recipe)
        self._amend_class(value, *recipe[1:3])
        return recipe

    def _note_use(self, value: Any) -> None:
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            self.imported.add(value.__name__)
        elif isinstance(value, (type, FunctionType, CACHED_FUNCTION)) and is_importable(value):
            self.imported.add(value.__module__)
        elif isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
            self.viewed.add(id(value.base))
        elif isinstance(value, np.ndarray):
            self.arrays.add(id(value))
        elif type(value) is torch.Tensor and value.layout is torch.strided:
            kind = self.viewed if _is_a_part(value) else self.arrays
            kind.add(value.untyped_storage().data_ptr())

    def _amend_class(self, kind: type[Any], arguments: Any, state: Any) -> None:
        attributes, _ = state
        _resolve_annotations(kind, attributes)
        if attributes.get("__slots__"):  # they take effect only as the class is made
            _, _, _, namespace, *_ = arguments
            namespace["__slots__"] = attributes["__slots__"]
        for name, attribute in attributes.items():
            if not is_generated(name, attribute):
                self._record(f"{kind.__name__}.{name}", attribute)

    def _amend_function(
        self, function: FunctionType, make: Any, arguments: Any, state: Any, *rest: Any
    ) -> tuple[Any, ...]:
        code, shared_globals, name, defaults, closure = arguments
        _, attributes = state
        _resolve_annotations(function, attributes)
        for scope in (shared_globals, attributes["__globals__"]):
            if "__file__" in scope:
                scope["__file__"] = _FILE_IN_A_WORKER
        if cells := function.__closure__:
            # cloudpickle would give each function its own copy of a variable that they share.
            closure = tuple(self._cells.setdefault(id(cell), CellType()) for cell in cells)
        if not is_installed(function.__globals__.get("__name__", "")):
            for label, value in (variables_of(function) | _defaults_of(function)).items():
                if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
                    self.submodules.add(value.__name__)
                elif "." not in label:
                    self._record(label, value)
        return make, (code, shared_globals, name, defaults, closure), state, *rest

    def _record(self, label: str, value: Any) -> None:
        if not _is_code(value) and value is not os.environ and id(value) not in self._by_name:
            self.variables[label] = value


def _is_code(value: Any) -> bool:
    is_definition = isinstance(value, (type, ModuleType, BuiltinFunctionType))
    return is_definition or hasattr(type(value), "__get__")


def _defaults_of(function: FunctionType) -> dict[str, Any]:
    """Those that could hold a secret, unlike None or a number."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return {
        f"{function.__name__}({each.name}=)": each.default
        for each in parameters
        if not isinstance(each.default, (type(None), int, float))
    }


def _is_public(value: Any) -> bool:
    if not isinstance(value, (type, FunctionType)):
        return False
    return (
        str(value.__module__).startswith("tensorferry.") and value.__name__ in tensorferry.__all__
    )


def _is_a_part(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes


def _resolve_annotations(definition: Any, attributes: dict[str, Any]) -> None:
    """The runner reads annotations, and one in quotes names a global that a worker lacks."""
    with contextlib.suppress(Exception):  # such as a name that only a type checker imports
        hints = typing.get_type_hints(definition)
        attributes["__annotations__"] = {
            name: hints[name] for name in attributes["__annotations__"]
        }
