"""Reads from a function's bytecode which variables and attributes it names."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF")
# How many values make up each one's index. Before Python 3.11, `+=` starts with DUP_TOP_TWO.
_ITEM_WRITES = {"STORE_SUBSCR": 1, "DELETE_SUBSCR": 1, "DUP_TOP_TWO": 1, "STORE_SLICE": 2}


class Use(NamedTuple):
    """One expression such as `self.model.config`. The code may do anything with its value."""

    names: tuple[str, ...]  # a variable, and then its attributes
    is_global: bool
    assigns: bool = False  # as in `self.user = name`
    assigns_item: bool = False  # as in `self.users[key] = name`


@functools.lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> list[Use]:
    """Includes the uses in the code's lambdas, comprehensions and inner functions."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    uses = [use for index in range(len(steps)) for use in _starting_at(index, steps, code)]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            uses += (u for u in uses_in(inner) if u.is_global or u.names[0] in inner.co_freevars)
    return list(dict.fromkeys(uses))


def _starting_at(index: int, steps: Sequence[dis.Instruction], code: CodeType) -> Iterator[Use]:
    step = steps[index]
    is_global = step.opname.endswith(("_GLOBAL", "_NAME"))
    if step.opname in _STORES:
        yield Use((step.argval,), is_global, assigns=True)
    elif step.opname in _LOADS:
        yield _with_attributes(Use((step.argval,), is_global), steps[index + 1 :])
    elif "LOAD_FAST" in step.opname:
        # From Python 3.13, one instruction may load two variables, or a cell for a closure.
        *earlier, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
        yield from (Use((name,), is_global) for name in earlier)
        if last not in code.co_cellvars + code.co_freevars:
            yield _with_attributes(Use((last,), is_global), steps[index + 1 :])


def _with_attributes(use: Use, following: Sequence[dis.Instruction]) -> Use:
    for index, (step, after) in enumerate(zip(following, following[1:])):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            use = use._replace(names=(*use.names, step.argval))
        elif step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            return use._replace(names=(*use.names, step.argval), assigns=True)
        elif step.opname in ("COPY", "DUP_TOP") and after.opname == "LOAD_ATTR":  # self.calls += 1
            return use._replace(names=(*use.names, after.argval), assigns=True)
        else:
            return use._replace(assigns_item=_assigns_item(following[index:]))
    return use


def _assigns_item(following: Sequence[dis.Instruction]) -> bool:
    """Whether these steps work out an index, and write there to the value on top of the stack."""
    depth = 0  # of what lies above that value
    for step, after in zip(following, following[1:]):
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if depth <= 0 or step.opname.startswith(("STORE", "RETURN", "POP_TOP")):
            return False
        if _ITEM_WRITES.get(after.opname) == depth:
            return True
        # `+=` copies the value and the index, which brings the value to the top again.
        if step.opname == after.opname == "COPY" and step.arg == after.arg == depth:
            return True
    return False
