"""Finds the statement that defined a class or function, in a script or in a notebook's cell."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, Union

_Statement = Union[ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef]


class Definition(NamedTuple):
    statement: _Statement
    scope: dict[str, Any]  # what its free names mean now


def definition_of(thing: Any, user_scope: dict[str, Any]) -> Definition | None:
    """`user_scope` is that of the code which refers to it."""
    functions = _functions_of(thing)
    for function in functions:
        code = function.__code__
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        for statement in _named(thing.__name__, text):
            first = min(node.lineno for node in [statement, *statement.decorator_list])
            if first <= code.co_firstlineno <= (statement.end_lineno or first):
                return Definition(
                    statement, {**function.__globals__, **_enclosed(thing, functions)}
                )
    if not isinstance(thing, type):
        return None

    # Only functions know where they were written, so a class without one is looked for by name.
    is_users = user_scope.get("__name__") == thing.__module__
    scope = user_scope if is_users else getattr(sys.modules.get(thing.__module__), "__dict__", {})
    for text in _texts(scope):
        for statement in reversed(_named(thing.__name__, text)):
            return Definition(statement, {**scope, **_enclosed(thing, [])})
    return None


def _functions_of(thing: Any) -> list[FunctionType]:
    """The function itself, or a class's own methods, without their decorators."""
    members = vars(thing).values() if isinstance(thing, type) else [thing]
    members = [m.fget if isinstance(m, property) else getattr(m, "__func__", m) for m in members]
    bare = (inspect.unwrap(member) for member in members if callable(member))
    return [function for function in bare if isinstance(function, FunctionType)]


def _enclosed(thing: Any, functions: Iterable[FunctionType]) -> dict[str, Any]:
    """What it holds on to itself: its bases, and the variables of a function around it."""
    is_local = "<locals>" in thing.__qualname__
    bases = getattr(thing, "__bases__", ())
    found = {b.__name__: b for b in bases if is_local or b.__module__ == thing.__module__}
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
    return found


def _texts(scope: dict[str, Any]) -> Iterator[str]:
    """The script, or the cells from the latest back."""
    yield "".join(linecache.getlines(scope.get("__file__") or "", scope))
    yield from reversed(scope.get("_ih", []))  # IPython's history
    cells = [name for name in linecache.cache if name.startswith("<")]  # of other shells
    yield from ("".join(linecache.getlines(name)) for name in reversed(cells))


def _named(name: str, text: str) -> list[_Statement]:
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:
        return []
    kinds = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    found = [node for node in nodes if isinstance(node, kinds) and node.name == name]
    return sorted(found, key=lambda node: node.lineno)
