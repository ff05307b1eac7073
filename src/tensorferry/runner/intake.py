"""Checks a request, and gives it the form that the handler's code expects."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
import typing
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorferry.errors import InvalidInput, listed, quoted
from tensorferry.runner.checks import InputWarnings, check, dtype_hint, with_media_hint
from tensorferry.wire import trees
from tensorferry.wire.signature import Signature, Spec, as_arguments, bind, flat_specs, range_of
from tensorferry.wire.trees import CONTAINERS

_DTYPE_IN_ERRORS = {
    torch.float64: r"\b[Dd]ouble|float64",
    torch.uint8: r"\bByte|unsigned char|uint8",
}


def packaging_of(value: Any) -> type:
    """`dict` for inputs by name, `tuple` for inputs by position, `object` for a single input."""
    return dict if isinstance(value, dict) else tuple if isinstance(value, tuple) else object


class Intake(NamedTuple):
    """Accepts inputs by name or by position, and repackages them like the first example's."""

    signature: Signature
    packaging: type | None = None

    def admit(self, value: Any) -> tuple[Any, InputWarnings | None]:
        """Check a request's value. Returns the value for `prepare`, and any warnings."""
        value = as_one_input(value, self.signature)
        args, kwargs = as_arguments(value)
        try:
            inputs = bind(self.signature, args, kwargs)
            warnings = check(self.signature, inputs)
        except InvalidInput as error:
            name = _only_required(self.signature)
            is_whole = isinstance(value, dict) or len(args) > len(self.signature.inputs)
            if name is None or self.signature.inputs[name] != Spec() or not is_whole:
                raise
            name = quoted(name)
            advice = f"If all of this {type(value).__name__} is {name}, send {{{name}: value}}"
            raise InvalidInput(f"{error}. {advice}") from None
        as_sent = self.packaging in (None, packaging_of(value)) or len(args) > len(inputs)
        return (value if as_sent else self.value_of(inputs)), warnings

    def checks_only_forms(self) -> bool:
        """Whether the check's result depends only on `Request.form`, and so can be cached.

        A form comes from the message's header, which holds neither tensors' contents nor long
        strings.
        """
        specs = (spec for _, spec in flat_specs(self.signature.inputs))
        return not any(range_of(s) or (s.frozen and isinstance(s.frozen[0], str)) for s in specs)

    def inputs_of(self, value: Any) -> dict[str, Any]:
        return bind(self.signature, *as_arguments(value))

    def value_of(self, inputs: dict[str, Any]) -> Any:
        leading = list(self.signature.inputs)[: len(inputs)]
        if self.packaging is dict or inputs.keys() != set(leading):
            return inputs
        args = tuple(inputs[name] for name in leading)
        bare = self.packaging is object and len(args) == 1 and packaging_of(args[0]) is object
        return args[0] if bare else args


def as_one_input(
    value: Any, signature: Signature, records: Container[str] = (), *, guess: bool = False
) -> Any:
    """Wrap a dict or a tuple as `(value,)` if it is the model's one input, as in `forward(batch)`.

    The input must be known to be a container, from its spec or because `records` names it. With
    `guess`, it is enough that the value's items cannot be the model's separate inputs.
    """
    if not isinstance(value, (dict, tuple)) or not value or signature.takes_other_inputs:
        return value
    if (name := _only_required(signature)) is None:
        return value
    spec = signature.inputs[name]
    is_known = spec.dtype is packaging_of(value) or name in records
    if not is_known and not (guess and spec == Spec()):
        return value
    if isinstance(value, dict):
        # A single key is likelier to be a mistyped name.
        is_whole = value.keys().isdisjoint(signature.inputs) and (is_known or len(value) > 1)
    else:
        is_bare = is_known and not isinstance(value[0], CONTAINERS)
        is_whole = is_bare or len(value) > len(signature.inputs)
    return (value,) if is_whole else value


def _only_required(signature: Signature) -> str | None:
    required = [name for name, spec in signature.inputs.items() if not spec.optional]
    return required[0] if required and required == list(signature.inputs)[:1] else None


def explained(failure: str, example: Any) -> str:
    """Add a hint to an example's error message, if the example looks like a common mistake."""
    if isinstance(example, tuple) and len(example) == 1 and packaging_of(example[0]) is not object:
        failure += f" (the model got the whole {type(example[0]).__name__} as its first input)"
    elif isinstance(example, tuple) and "positional argument" in failure:
        failure += ". If the whole tuple is one input, send (value,)"
    dtypes = {leaf.dtype for leaf in trees.leaves(example).values() if torch.is_tensor(leaf)}
    for dtype, pattern in _DTYPE_IN_ERRORS.items():
        if dtype in dtypes and re.search(pattern, failure) and ".to(torch." not in failure:
            hint = dtype_hint(torch.float32, dtype)
            return f"{failure}. {hint[0].upper()}{hint[1:]}"
    return with_media_hint(failure, example)


def path_in(value: Any, names: list[str], path: trees.Path) -> trees.Path | None:
    """Convert a path that starts with an input's name to a path in `value`, however packaged."""
    name, *rest = path
    if isinstance(value, dict):
        return path
    if name not in names:
        return None
    if isinstance(value, tuple):
        return (names.index(name), *rest)
    return tuple(rest) if name == names[0] else None


class Records:
    """Rebuilds named tuples and dataclasses, which arrive as plain tuples and dicts.

    It finds their classes in the annotations of the function's parameters.
    """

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
    signature = inspect.signature(kind)
    hints = _hints(kind)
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
