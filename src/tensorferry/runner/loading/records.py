"""Rebuilds named tuples and dataclasses in a request, which arrive as plain tuples and dicts."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from tensorferry.errors import InvalidInput, listed, quoted


class Records:
    """Rebuilds the arguments whose parameters are annotated with such a class."""

    def __init__(self, function: Any = None) -> None:
        hints = _hints(function)
        self.kinds = {name: kind for name, hint in hints.items() if (kind := _record_in(hint))}
        self.kinds.pop("return", None)
        self.plain_kinds = _plain_kinds(function, hints)  # for reading JSON and form bodies
        self._names = list(inspect.signature(function).parameters) if self.kinds else []

    def rebuilt(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if not self.kinds:
            return args, kwargs
        named = [_rebuilt(self.kinds.get(name), arg, name) for name, arg in zip(self._names, args)]
        others = {name: _rebuilt(self.kinds.get(name), arg, name) for name, arg in kwargs.items()}
        return [*named, *args[len(named) :]], others


def _plain_kinds(function: Any, hints: Mapping[str, Any]) -> dict[str, type]:
    """The parameters that take a str or a list, by their annotations or else their defaults."""
    kinds: dict[str, Any] = {}
    with contextlib.suppress(TypeError, ValueError):
        kinds = {n: type(p.default) for n, p in inspect.signature(function).parameters.items()}
    for name, hint in hints.items():
        choices = typing.get_args(hint)
        if len(choices) == 2 and choices[1] is type(None):
            hint = choices[0]
        kinds[name] = typing.get_origin(hint) or hint
    return {name: kind for name, kind in kinds.items() if kind in (str, list)}


def _hints(annotated: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(annotated)
    except Exception:  # such as a name that is imported only for a type checker
        return dict(getattr(annotated, "__annotations__", {}))


def _record_in(hint: Any) -> type | None:
    """The named tuple or dataclass in an annotation, looking through Optional."""
    kinds = [kind for kind in typing.get_args(hint) if kind is not type(None)]
    kind = kinds[0] if len(kinds) == 1 and type(None) in typing.get_args(hint) else hint
    if not isinstance(kind, type) or typing.get_origin(kind) or issubclass(kind, Mapping):
        return None
    return kind if hasattr(kind, "_fields") or dataclasses.is_dataclass(kind) else None


def _rebuilt(kind: type | None, value: Any, path: str) -> Any:
    if kind is None or type(value) not in (tuple, list, dict):
        return value
    signature, hints = inspect.signature(kind), _hints(kind)
    try:
        bound = signature.bind(**value) if isinstance(value, dict) else signature.bind(*value)
    except TypeError as error:
        raise InvalidInput(
            f"input {quoted(path)}: expected a tuple or a dict of {listed(signature.parameters)}, "
            f"to make a {kind.__name__}: {error}"
        ) from None
    fields = bound.arguments.items()
    return kind(
        **{n: _rebuilt(_record_in(hints.get(n)), item, f"{path}.{n}") for n, item in fields}
    )
