"""What a model takes and gives: names, dtypes and shapes."""

from __future__ import annotations

import math
import numbers
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Optional, Union

import numpy as np

from tensorferry.errors import InvalidInput, listed, quoted, suggestion
from tensorferry.wire.dtypes import BY_NAME, dtype_name, from_torch, to_numpy, to_torch
from tensorferry.wire.tensors import Arrays, is_tensor
from tensorferry.wire.trees import child_path, children

if TYPE_CHECKING:
    import torch

Size = Union[int, str, None]
Bounds = tuple[Optional[float], Optional[float]]
BATCH = "batch"

_PLAIN_TYPES = (bytes, str, bool, int, float, dict, list, tuple)
_PLAIN_BY_NAME: dict[str, type] = {f"python.{kind.__name__}": kind for kind in _PLAIN_TYPES}
_PLAIN_BY_NAME |= {"bytes": bytes, "str": str}
_PLAIN_NAMES = {kind: name for name, kind in _PLAIN_BY_NAME.items()}


@dataclass(frozen=True, init=False)
class Spec:
    """One input or output, such as `Spec(torch.uint8, ("batch", 3, 320, 256))`.

    In `shape`, None is any size, and a name is any size that is equal on all axes of that name.
    `dtype` can also be a plain type such as `bytes`; for a dict, list or tuple, `parts` describes
    the items by key or index. What is left out is not checked.

    `frozen` holds the only value accepted for a number, str or None that tracing made constant.
    `values` holds the lowest and the highest value allowed, such as `(0, 30521)` for token ids;
    None is no limit. With `values_are_guessed`, that range is enforced only on devices where a bad
    index would do more harm than raise an exception. No range is guessed for ONNX or AOTInductor,
    or if the model slices, computes with or reads the input before its embedding, catches the
    lookup's error, or takes an option that might select a larger table. Nor is one on a GPU, if a
    model other than a Hugging Face one accepts an input that no example gives, such as `mask=None`.

    `columns` names the columns of a table, such as a CSV file, in the order that the model takes.
    A tensor has no names, so a program that sends one has to follow this order itself.

    In a signature from a client of NumPy arrays, a tensor's `dtype` is NumPy's, as `np.uint8`.
    """

    dtype: torch.dtype | type | None
    shape: tuple[Size, ...] | None
    optional: bool
    parts: Mapping[str, Spec] | None
    frozen: tuple[Any, ...]
    values: Bounds | None
    values_are_guessed: bool
    columns: tuple[str, ...] | None

    def __init__(
        self,
        dtype: torch.dtype | type | None = None,
        shape: Sequence[Size] | None = None,
        *,
        optional: bool = False,
        parts: Mapping[str, Spec] | None = None,
        frozen: tuple[Any, ...] = (),
        values: Sequence[float | None] | None = None,
        values_are_guessed: bool = False,
        columns: Iterable[str] | None = None,
    ) -> None:
        if dtype is not None and not _name_of(dtype):
            raise ValueError(f"expected a torch dtype that can be sent, or bytes, got {dtype}")
        if shape is not None:
            if isinstance(shape, str) or not all(map(_is_size, shape)):
                raise ValueError(f"expected a shape of sizes, names and None, got {shape!r}")
            shape = tuple(None if size == -1 else size for size in shape)
        vars(self).update(dtype=dtype, shape=shape, optional=optional, parts=parts, frozen=frozen)
        vars(self)["values"] = None if values is None else _bounds(values, dtype)
        vars(self)["values_are_guessed"] = values_are_guessed
        vars(self)["columns"] = None if columns is None else _column_names(columns)

    def __str__(self) -> str:
        kind = "any" if self.dtype is None else _shown_name(self.dtype)
        if self.frozen:
            return f"always {self.frozen[0]!r}"
        if self.shape is None:
            return kind
        return f"{kind} [{', '.join('*' if size is None else str(size) for size in self.shape)}]"


@dataclass(frozen=True)
class Signature:
    """A model's inputs, in positional order, and its outputs.

    `ranges` has the lowest and the highest size of named axes. With `takes_other_inputs`, the model
    also accepts names that `inputs` lacks. With `sizes_are_guessed`, the sizes come from examples,
    so a request of other sizes still reaches the model.
    """

    inputs: Mapping[str, Spec] = field(default_factory=dict)
    outputs: Mapping[str, Spec] = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)
    takes_other_inputs: bool = False
    sizes_are_guessed: bool = False

    def __str__(self) -> str:
        untyped = [name for name, spec in self.inputs.items() if spec == Spec(optional=True)]
        typed = {name: spec for name, spec in self.inputs.items() if name not in untyped}
        rows = [
            (role, path, _described(spec))
            for role, specs in (("input", typed), ("output", self.outputs))
            for path, spec in flat_specs(specs)
        ]
        width = max((len(path) for _, path, _ in rows), default=0)
        lines = [f"{role:<8}{path:<{width + 2}}{text}" for role, path, text in rows]
        lines += (
            f"{axis} is at least {low}" if high is None else f"{axis} is from {low} to {high}"
            for axis, (low, high) in self.ranges.items()
        )
        if untyped:
            lines.append(f"also takes: {', '.join(untyped)}")
        if self.takes_other_inputs:
            lines.append("other inputs are passed on unchecked")
        return "\n".join(lines)


def range_of(spec: Spec) -> str:
    """The spec's range of `values` in words. Empty if it has none."""
    low, high = spec.values or (None, None)
    if low is None:
        return "" if high is None else f"values up to {high}"
    return f"values from {low} " + ("up" if high is None else f"to {high}")


def as_arguments(value: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict is keyword arguments, a tuple positional ones, and anything else the only one."""
    if isinstance(value, dict):
        return (), value
    return (value if isinstance(value, tuple) else (value,)), {}


def bind(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name. Positional ones past the last name are left out, if allowed."""
    if len(args) > len(signature.inputs) and not signature.takes_other_inputs:
        raise InvalidInput(
            f"expected at most {len(signature.inputs)} inputs ({listed(signature.inputs)}), "
            f"got a tuple of {len(args)}"
        )
    return dict(zip(signature.inputs, args), **{str(k): v for k, v in kwargs.items()})


def spec_of(value: object) -> Spec:
    """The narrowest description of a value. A list gets no `parts`, as its length may vary."""
    if isinstance(value, Spec):
        return value
    if is_tensor(value):
        return Spec(value.dtype if _name_of(value.dtype) else None, tuple(value.shape))
    if isinstance(value, (dict, tuple)):
        parts = {key: spec_of(item) for key, item in items_of(value).items()}
        return Spec(dict if isinstance(value, dict) else tuple, parts=parts)
    return Spec(next((kind for kind in _PLAIN_TYPES if isinstance(value, kind)), None))


def constant_spec(value: object) -> Spec:
    """For an input that tracing has replaced with its value."""
    return Spec(spec_of(value).dtype, frozen=(value,))


def items_of(container: Any) -> dict[str, Any]:
    """A container's items under the names that `Spec.parts` uses."""
    return {str(key): item for key, item in children(container)}


def flat_specs(specs: Mapping[str, Spec], path: str | None = None) -> Iterator[tuple[str, Spec]]:
    for name, spec in specs.items():
        if spec.parts:
            yield from flat_specs(spec.parts, child_path(path, name))
        else:
            yield child_path(path, name), spec


def spec_to_plain(spec: Spec) -> dict[str, Any]:
    plain = {
        "dtype": spec.dtype and _name_of(spec.dtype),
        "shape": None if spec.shape is None else list(spec.shape),
        "optional": spec.optional or None,
        "parts": None if spec.parts is None else specs_to_plain(spec.parts),
        "frozen": list(spec.frozen) or None,
        "values": spec.values and list(spec.values),
        "values_are_guessed": spec.values_are_guessed or None,
        "columns": spec.columns and list(spec.columns),
    }
    return {key: item for key, item in plain.items() if item is not None}


def specs_to_plain(specs: Mapping[str, Spec]) -> dict[str, Any]:
    return {name: spec_to_plain(spec) for name, spec in specs.items()}


def specs_from_plain(
    plain: Mapping[str, Any], *, strict: bool = True, arrays: Arrays = "torch"
) -> dict[str, Spec]:
    """`strict` refuses unknown fields, to catch typos. Turn it off for a newer handler's specs."""
    return {name: _spec_from_plain(spec, strict, arrays) for name, spec in plain.items()}


def signature_to_plain(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": specs_to_plain(signature.inputs),
        "outputs": specs_to_plain(signature.outputs),
        "ranges": {axis: list(bounds) for axis, bounds in signature.ranges.items()},
        "takes_other_inputs": signature.takes_other_inputs,
        "sizes_are_guessed": signature.sizes_are_guessed,
    }


def signature_from_plain(plain: Mapping[str, Any], arrays: Arrays = "torch") -> Signature:
    return Signature(
        specs_from_plain(plain["inputs"], strict=False, arrays=arrays),
        specs_from_plain(plain["outputs"], strict=False, arrays=arrays),
        {axis: (low, high) for axis, (low, high) in plain["ranges"].items()},
        plain["takes_other_inputs"],
        plain["sizes_are_guessed"],
    )


def _spec_from_plain(plain: Mapping[str, Any], strict: bool, arrays: Arrays) -> Spec:
    known = [each.name for each in fields(Spec)]
    for key in plain if strict else ():
        if key not in known:
            raise ValueError(f"a spec has no field {quoted(key)}{suggestion(key, known)}")
    name = plain.get("dtype")
    parts = plain.get("parts")
    spec = Spec(
        shape=plain.get("shape"),
        optional=bool(plain.get("optional")),
        parts=None if parts is None else specs_from_plain(parts, strict=strict, arrays=arrays),
        frozen=tuple(plain.get("frozen", ())),
        values_are_guessed=bool(plain.get("values_are_guessed")),
        columns=plain.get("columns"),
    )
    if name is not None:  # set here, as Spec refuses NumPy's dtypes, which no handler can declare
        vars(spec)["dtype"] = _dtype_named(name, arrays)
    if plain.get("values") is not None:
        vars(spec)["values"] = _bounds(plain["values"], spec.dtype)
    return spec


def _bounds(values: Any, dtype: Any) -> Bounds:
    is_pair = isinstance(values, (list, tuple)) and len(values) == 2
    low, high = map(_bound, values, (-math.inf, math.inf)) if is_pair else (None, None)
    given = [bound for bound in (low, high) if bound is not None]
    are_numbers = all(type(n) is int or (type(n) is float and math.isfinite(n)) for n in given)
    if not is_pair or not are_numbers or given != sorted(given):
        raise ValueError(
            f"expected values to be (lowest, highest), each a number or None, got {values!r}"
        )
    if dtype is not None and not re.match("u?int|b?float|bool", name := _shown_name(dtype)):
        raise ValueError(f"expected real numbers for a range of values, got {name}")
    return low, high


def _bound(given: Any, no_limit: float) -> Any:
    """A number of any type as a Python int or float, so that it can be written as JSON."""
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        return given
    if isinstance(given, numbers.Integral):
        return int(given)
    return None if float(given) == no_limit else float(given)


def _column_names(columns: Iterable[str]) -> tuple[str, ...]:
    names = () if isinstance(columns, str) else tuple(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"expected columns to be a list of names as text, got {quoted(columns)}")
    return tuple(map(str, names))


def _described(spec: Spec) -> str:
    columns = f"columns {listed(spec.columns)}" if spec.columns else ""
    return ", ".join(filter(None, [str(spec), range_of(spec), "optional" * spec.optional, columns]))


def _name_of(dtype: Any) -> str:
    """Empty for what is neither a plain type nor a torch dtype that can be sent."""
    if isinstance(dtype, type):
        return _PLAIN_NAMES.get(dtype, "")
    is_torchs = isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))
    return dtype_name(dtype) if is_torchs and from_torch(dtype) else ""


def _shown_name(dtype: Any) -> str:
    return _name_of(dtype).removeprefix("python.") or np.dtype(dtype).name


def _dtype_named(name: str, arrays: Arrays) -> torch.dtype | type:
    if name in BY_NAME:
        return to_torch(BY_NAME[name]) if arrays == "torch" else to_numpy(name).type
    if name in _PLAIN_BY_NAME:
        return _PLAIN_BY_NAME[name]
    hint = suggestion(name, [*BY_NAME, *_PLAIN_BY_NAME])
    raise ValueError(f"there is no dtype {quoted(name)}{hint}")


def _is_size(size: object) -> bool:
    return size is None or isinstance(size, str) or (type(size) is int and size >= -1)
