"""Finds the statement that defined a class or function, in a script or in a notebook's cell."""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Union

from tensorferry.archive.classes.bytecode import closure, fingerprint

_Statement = Union[ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef]


class Definition(NamedTuple):
    statement: ast.stmt
    scope: dict[str, Any]  # the current values of the names that it uses


def undecorated(thing: Any) -> Any:
    """The function that decorators turned into `thing`, or else `thing` itself.

    A decorator without functools.wraps sets no __wrapped__. So this searches closures and
    attributes for a function whose global name is bound to `thing`.
    """
    waiting, seen = [thing], {id(thing)}
    for outer in waiting:
        if isinstance(outer, FunctionType) and outer.__globals__.get(outer.__name__) is thing:
            return outer
        held = [*getattr(outer, "__dict__", {}).values(), *closure(outer).values()]
        for inner in [] if isinstance(outer, type) else held:
            if callable(inner) and id(inner) not in seen:
                seen.add(id(inner))
                waiting.append(inner)
    return thing


def lambda_definition(function: FunctionType, name: str) -> Definition | None:
    """The statement `name = lambda ...`, or None if the lambda's source cannot be identified."""
    code = function.__code__
    lambdas = (node for node in _nodes(_file_text(function)) if isinstance(node, ast.Lambda))
    sources = {ast.unparse(node) for node in lambdas if node.lineno == code.co_firstlineno}
    if len(sources) > 1:
        sources = {
            source for source in sources if _lambda_fingerprint(source) == list(fingerprint(code))
        }
    if len(sources) != 1:
        return None
    statement = ast.parse(f"{name} = {sources.pop()}").body[0]
    return Definition(statement, {**function.__globals__, **closure(function)})


def _lambda_fingerprint(source: str) -> list[str]:
    constants = compile(source, "", "eval", dont_inherit=True).co_consts
    return list(fingerprint([code for code in constants if isinstance(code, CodeType)][-1]))


def definition_of(thing: Any, user_scope: dict[str, Any]) -> Definition | None:
    """The class or def statement of `thing`. `user_scope` is that of the code which uses it."""
    functions = _functions_of(thing)
    for function in functions:
        code = function.__code__
        for statement in _named(thing.__name__, _file_text(function)):
            first = min(node.lineno for node in [statement, *statement.decorator_list])
            if first <= code.co_firstlineno <= (statement.end_lineno or first):
                return Definition(
                    statement, {**function.__globals__, **_enclosed(thing, functions)}
                )
    if not isinstance(thing, type):
        return None

    # Only functions record their file and line, so a class without methods is searched by name.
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
    """Values that its globals may lack: its base classes, and its closures' variables."""
    is_local = "<locals>" in thing.__qualname__
    bases = getattr(thing, "__bases__", ())
    found = {b.__name__: b for b in bases if is_local or b.__module__ == thing.__module__}
    for function in functions:
        found |= closure(function)
    return found


def _file_text(function: FunctionType) -> str:
    return "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))


def _texts(scope: dict[str, Any]) -> Iterator[str]:
    """The script's source, then a notebook's cells from the latest to the first."""
    yield "".join(linecache.getlines(scope.get("__file__") or "", scope))
    yield from reversed(scope.get("_ih", []))  # IPython's history
    cells = [name for name in linecache.cache if name.startswith("<")]  # cells of other shells
    yield from ("".join(linecache.getlines(name)) for name in reversed(cells))


def _nodes(text: str) -> Iterable[ast.AST]:
    try:
        return ast.walk(ast.parse(text))
    except SyntaxError:
        return []


def _named(name: str, text: str) -> list[_Statement]:
    kinds = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    found = [node for node in _nodes(text) if isinstance(node, kinds) and node.name == name]
    return sorted(found, key=lambda node: node.lineno)
