"""A module that holds one class from a script or a notebook, and just what that class uses.

Classes and functions are copied as source, and variables with the values that they have now.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tensorferry.archive.classes.definitions import Definition, definition_of
from tensorferry.archive.classes.expressions import PRELUDE, Inexpressible, expression, import_path
from tensorferry.errors import EncodeError, Error, quoted
from tensorferry.runner import causes

_ADVICE = "Put the handler in a .py file, and give pack that file"


def excerpt(kind: type[Any]) -> str:
    writer = _Writer()
    try:
        writer.define(kind, {})
    except Inexpressible:
        raise Error(
            f"cannot find the source of {kind.__name__}, which Python keeps for a script or a "
            f"notebook, but not for a prompt, -c or type(). {_ADVICE}"
        ) from None
    while writer.later:
        writer.bind(*writer.later.pop())
    text = "\n\n".join([writer.future + PRELUDE, *writer.statements]) + "\n"
    _check(text, writer.defined)
    return text


class _Writer:
    def __init__(self) -> None:
        self.future = ""
        self.statements: list[str] = []
        self.defined: dict[str, Any] = {}
        self.later: list[tuple[str, dict[str, Any]]] = []
        self._bound: dict[str, Any] = {}

    def define(self, thing: Any, scope: dict[str, Any]) -> str:
        name = getattr(thing, "__name__", None)
        if not isinstance(name, str) or not callable(thing):
            raise Inexpressible(thing)
        if self.defined.get(name) is thing:
            return name
        if not (definition := definition_of(thing, scope)):
            raise Inexpressible(thing)
        self._claim(name, thing)
        self.defined[name] = thing
        self._write(definition)
        return name

    def bind(self, name: str, scope: dict[str, Any]) -> None:
        value = scope[name]
        if name in self._bound and self._bound[name] is value:
            return
        try:
            source = expression(value, lambda thing: self.define(thing, scope))
        except (Inexpressible, EncodeError, RecursionError):
            raise Error(
                f"the handler uses the variable {quoted(name)}, whose {type(value).__name__} "
                "cannot be written as source. Make it in the handler's load hook, or give a model "
                f"to pack and use self.model. Or: {_ADVICE.lower()}"
            ) from None
        self._claim(name, value)
        if source != name:
            self.statements.append(f"{name} = {source}")

    def _claim(self, name: str, value: Any) -> None:
        if self._bound.setdefault(name, value) is not value:
            raise Error(
                f"the handler uses two things named {quoted(name)}; if one was defined again, "
                f"run again the code that uses it. {_ADVICE} otherwise"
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
            else:  # it may be a subclass of the one that is being written
                self.later.append((name, scope))
        self.statements += [f"_import({name!r})" for name in _submodules(statement, scope)]
        self.statements.append(source)


def _free_names(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each with whether the statement itself reads it, rather than a function that it defines."""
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
    """Such as PIL.Image, which importing PIL does not bring."""
    found = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if isinstance(scope.get(first), ModuleType):
                found.add(f"{scope[first].__name__}.{rest}")
    return sorted(found & sys.modules.keys())


def _check(text: str, originals: dict[str, Any]) -> None:
    """Source does not show what was changed after it ran, so the copies are compared."""
    module = sys.modules[f"{__name__}_{id(text)}"] = ModuleType(f"{__name__}_{id(text)}")
    try:
        exec(compile(text, "<handler>", "exec", dont_inherit=True), vars(module))
    except Exception as error:
        cause = causes.summary(error)
        raise Error(f"the handler's source does not run alone: {cause}. {_ADVICE}") from error
    finally:
        del sys.modules[module.__name__]  # where dataclasses look for it
    for name, original in originals.items():
        ours, theirs = _traits(vars(module)[name], name), _traits(original, name)
        for path in sorted(path for path in {*ours, *theirs} if ours.get(path) != theirs.get(path)):
            raise Error(
                f"{path} is not what its source gives now: it, or a variable that it was made "
                "from, has changed since. Write the value in the definition, and run that again"
            )


def _traits(thing: Any, path: str) -> dict[str, str]:
    """A class's attributes and a function's defaults, as far as they can be compared."""
    if isinstance(thing, type):
        own = ((name, member) for name, member in vars(thing).items() if not _is_pythons(name))
        return {f"{path}.{name}": _spelled(member) for name, member in own}
    return {path: _spelled(thing)}


def _is_pythons(name: str) -> bool:
    """Such as __module__, or an enum's _member_map_."""
    return name.startswith("_") and name.endswith("_") and name != "__init__"


def _spelled(value: Any) -> str:
    value = getattr(value, "__func__", value)
    if isinstance(value, FunctionType):
        return f"{value.__name__}{_spelled([value.__defaults__, value.__kwdefaults__])}"
    with contextlib.suppress(EncodeError, RecursionError):
        return expression(value, lambda thing: getattr(thing, "__name__", type(thing).__name__))
    return type(value).__name__
