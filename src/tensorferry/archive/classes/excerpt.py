"""Writes a module with one class from a script or a notebook, and only what that class uses.

Classes and functions are copied as source, and variables with their current values.
"""

from __future__ import annotations
import __future__

import ast
import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from tensorferry.archive.classes.changes import first_change
from tensorferry.archive.classes.definitions import (
    Definition,
    definition_of,
    lambda_definition,
    undecorated,
)
from tensorferry.archive.classes.expressions import PRELUDE, Inexpressible, expression
from tensorferry.archive.classes.imports import import_path
from tensorferry.errors import EncodeError, Error, quoted
from tensorferry.runner import causes

_ADVICE = "Put the handler in a .py file, and give pack that file"


def excerpt(kind: type[Any]) -> str:
    writer = _Writer()
    try:
        writer.define(kind, {})
    except Inexpressible:
        raise Error(
            f"cannot find the source of {kind.__name__}. Python keeps no source for a class that "
            f"was made at its prompt, with python -c or with type(). {_ADVICE}"
        ) from None
    while writer.deferred:
        writer.bind(*writer.deferred.pop())
    text = "\n\n".join([writer.future + PRELUDE, *writer.statements]) + "\n"
    _check(text, kind)
    return text


class _Writer:
    def __init__(self) -> None:
        self.future = ""
        self.statements: list[str] = []
        self.defined: dict[str, Any] = {}
        self.deferred: list[tuple[str, dict[str, Any]]] = []
        self._bound: dict[str, Any] = {}

    def define(self, thing: Any, scope: dict[str, Any]) -> str:
        for name, known in self.defined.items():
            if known is thing:
                return name
        bare: Any = undecorated(thing) if callable(thing) else None
        name = getattr(bare, "__name__", "")
        if isinstance(bare, FunctionType) and name == "<lambda>":
            name = f"_lambda_{len(self.defined)}"
            definition = lambda_definition(bare, name)
        elif not name or not isinstance(name, str) or import_path(inspect.unwrap(bare)):
            raise Inexpressible(thing)  # an object, or a wrapper around an imported function
        else:
            definition = self._namedtuple_definition(thing, scope) or definition_of(bare, scope)
        if not definition:
            raise Inexpressible(thing)
        self._claim(name, thing)
        self.defined[name] = thing
        self._write(definition)
        return name

    def _namedtuple_definition(self, kind: Any, scope: dict[str, Any]) -> Definition | None:
        """A class from collections.namedtuple has no class statement, so write the call instead."""
        is_namedtuple = isinstance(kind, type) and "_fields" in vars(kind)
        if not is_namedtuple or vars(kind).get("__annotations__"):
            return None
        defaults = expression([*kind._field_defaults.values()], lambda it: self.define(it, scope))
        arguments = f"{kind.__name__!r}, {kind._fields}, rename=True, defaults={defaults} or None"
        source = f"{kind.__name__} = _import('collections').namedtuple({arguments})"
        return Definition(ast.parse(source).body[0], {})

    def bind(self, name: str, scope: dict[str, Any]) -> None:
        value = scope[name]
        if name in self._bound and self._bound[name] is value:
            return
        try:
            source = expression(value, lambda thing: self.define(thing, scope))
        except Inexpressible as error:
            raise _cannot_write(name, error.args[0]) from None
        except (EncodeError, RecursionError):
            raise _cannot_write(name, value) from None
        self._claim(name, value)
        if source != name:
            self.statements.append(f"{name} = {source}")

    def _claim(self, name: str, value: Any) -> None:
        if self._bound.setdefault(name, value) is not value:
            raise Error(
                f"the handler uses two things named {quoted(name)}; if you redefined it, rerun "
                f"the code that uses it. Or: {_ADVICE.lower()}"
            )

    def _write(self, definition: Definition) -> None:
        statement, scope = definition
        if scope.get("annotations") is __future__.annotations:
            self.future = "from __future__ import annotations\n\n"
        source = ast.unparse(statement)
        for name, is_needed_now in _free_names(compile(source, "", "exec", dont_inherit=True)):
            if name not in scope or name in ("__name__", "__file__"):
                continue
            if is_needed_now or not isinstance(scope[name], type) or import_path(scope[name]):
                self.bind(name, scope)
            else:  # this class may inherit from the one being written, so it has to come after
                self.deferred.append((name, scope))
        self.statements += [f"_import({name!r})" for name in _submodules(statement, scope)]
        self.statements.append(source)


def _cannot_write(name: str, part: Any) -> Error:
    what, advice = type(part).__name__, "Make it in the handler's load hook"
    if isinstance(part, (type, FunctionType)):
        what, advice = part.__name__, "Define it with a def or class statement of its own"
    elif isinstance(part, torch.nn.Module):
        advice += ", or give it to pack as the model and use self.model"
    return Error(
        f"the handler uses the variable {quoted(name)}, whose {what} cannot be written as source. "
        f"{advice}. Or: {_ADVICE.lower()}"
    )


def _free_names(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each global name that the code reads, and whether it is read at definition time."""
    own = {"__annotations__"}
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation == "STORE_NAME":
            own.add(argument)
        elif operation == "LOAD_GLOBAL" or (operation == "LOAD_NAME" and argument not in own):
            yield argument, operation == "LOAD_NAME"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _free_names(constant)


def _submodules(statement: ast.AST, scope: dict[str, Any]) -> list[str]:
    """The submodules that need their own import: `import PIL` does not load PIL.Image."""
    found = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if isinstance(scope.get(first), ModuleType):
                found.add(f"{scope[first].__name__}.{rest}")
    return sorted(found & sys.modules.keys())


def _check(text: str, kind: type[Any]) -> None:
    module = sys.modules[f"{__name__}_{id(text)}"] = ModuleType(f"{__name__}_{id(text)}")
    try:
        exec(compile(text, "<handler>", "exec", dont_inherit=True), vars(module))
    except Exception as error:
        cause = causes.summary(error)
        raise Error(f"the handler's source does not run alone: {cause}. {_ADVICE}") from error
    finally:
        del sys.modules[module.__name__]  # dataclasses need it there while the source runs
    if path := first_change(kind, vars(module)[kind.__name__], kind.__name__):
        raise Error(
            f"{path} is not what its source gives now: the value is random, or it (or a variable "
            "it was made from) was changed or wrapped after its definition. Put those changes in "
            f"the definition, or make the value in the handler's load hook. Or: {_ADVICE.lower()}"
        )
