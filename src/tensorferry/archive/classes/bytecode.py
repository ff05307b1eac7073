"""What a function's code does, in a form that does not depend on where it was compiled."""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "CONTAINS_OP", "IS_OP")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR", "LOAD_METHOD")


def fingerprint(code: CodeType) -> Iterator[str]:
    """The names, constants and operators that the code uses, in order."""
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if isinstance(argument, CodeType):
            # Class bodies are skipped, as they hold their own module and qualified name.
            if argument.co_flags & inspect.CO_OPTIMIZED:
                yield from fingerprint(argument)
        elif operation.startswith(_LOADS):
            yield from argument if isinstance(argument, tuple) else [argument]
        elif operation.startswith(_OPERATORS):
            yield f"{operation} {instruction.argrepr}"
        elif operation.endswith(("_CONST", "_SMALL_INT")) and "<locals>" not in repr(argument):
            is_set = isinstance(argument, frozenset)
            yield repr(sorted(map(repr, argument)) if is_set else argument)


def closure(thing: object) -> dict[str, Any]:
    """The variables that a function captures from enclosing functions."""
    found = {}
    if isinstance(thing, FunctionType):
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it has no value yet
                found[name] = cell.cell_contents
    return found


def is_same_code(one: CodeType, other: CodeType) -> bool:
    """Ignores order, as the compiler moves and repeats blocks depending on the line layout."""
    ours, theirs = (set(fingerprint(code)) for code in (one, other))
    is_rewritten = "@pytest_ar" in ours  # pytest compiles assertions in its own way
    return one.co_name == other.co_name and (is_rewritten or ours == theirs)
