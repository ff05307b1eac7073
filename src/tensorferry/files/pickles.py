"""Reads a pickle as a description. Nothing that it names is imported or called.

Even torch's weights-only unpickler lets a small file allocate or compute without bound.
"""

import pickletools
from typing import Any, BinaryIO, NamedTuple

from tensorferry.errors import DecodeError, printable
from tensorferry.interop.bounds import Budget


class Name(NamedTuple):
    """A class or a function that the pickle refers to."""

    path: str


class Stored(NamedTuple):
    """A reference to data outside the pickle."""

    reference: Any


class Call:
    """What calling `function` would give, with the keys and values that are then set on it.

    A dict is one too, as hashing a stranger's keys can take for ever.
    """

    def __init__(self, function: Any, arguments: Any = ()) -> None:
        self.function = function
        self.arguments = arguments
        self.items: list[Any] = []


DICT = Name("builtins.dict")

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "SHORT_BINSTRING", "BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def describe_pickle(file: BinaryIO, budget: Budget, references: list[Stored] | None = None) -> Any:
    """The next pickle in the file: plain values, `Name`s, `Call`s and `Stored`s, perhaps cyclic.

    Each `Stored` is also added to `references`.
    """
    machine = _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(file):
            budget.take_items()
            machine.step(opcode.name, argument)
            if references is not None and opcode.name == "BINPERSID":
                references.append(machine.stack[-1])
        return machine.stack.pop()
    except (ValueError, LookupError, AttributeError, OverflowError, DeprecationWarning) as error:
        raise DecodeError(f"its pickle is damaged ({printable(str(error)[:100])})") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, code: str, argument: Any) -> None:
        pop = self.stack.pop
        match code:
            case _ if code in _LITERALS:
                self.stack.append(argument)
            case _ if code in _CONSTANTS:
                self.stack.append(_CONSTANTS[code])
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                self.stack.append(self._memo[argument])
            case "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
            case "TUPLE":
                items = self._since_mark()
                self.stack.append(tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                self.stack.append(tuple([pop() for _ in range(int(code[-1]))][::-1]))
            case "EMPTY_LIST":
                self.stack.append([])
            case "EMPTY_DICT":
                self.stack.append(Call(DICT))
            case "EMPTY_SET":
                self.stack.append(Call(Name("builtins.set")))
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                count = 2 if code == "SETITEM" else 1
                items = (
                    self._since_mark() if code[-1] == "S" else [pop() for _ in range(count)][::-1]
                )
                target = self.stack[-1]
                (target.items if isinstance(target, Call) else target).extend(items)
            case "GLOBAL":
                self.stack.append(Name(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                name, module = pop(), pop()
                if type(name) is not str or type(module) is not str:
                    raise ValueError("a name is not text")
                self.stack.append(Name(f"{module[:200]}.{name[:200]}"))
            case "REDUCE" | "NEWOBJ":
                arguments = pop()
                self.stack.append(Call(pop(), arguments))
            case "BINPERSID":
                self.stack.append(Stored(pop()))
            case "BUILD":  # attributes, such as a state dict's _metadata, are no part of a value
                pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"tensors are never saved with the opcode {code}")

    def _since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items
