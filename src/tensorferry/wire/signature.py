"""What a model takes and gives: names, dtypes and shapes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorferry.errors import quoted, suggestion
from tensorferry.wire.memory import FROM_TORCH
from tensorferry.wire.trees import child_path

Size = int | str | None
BATCH = "batch"

_PLAIN_TYPES = (bytes, str, bool, int, float, dict, list, tuple)
_BY_NAME: dict[str, torch.dtype | type] = {
    **{dtype.name: torch_dtype for torch_dtype, dtype in FROM_TORCH.items()},
    **{f"python.{kind.__name__}": kind for kind in _PLAIN_TYPES},
    "bytes": bytes,
    "str": str,
}
_NAMES = {kind: name for name, kind in _BY_NAME.items()}


@dataclass(frozen=True)
class Spec:
    """One input or output, such as `Spec(torch.uint8, ("batch", 3, 320, 256))`.

    In `shape`, a name is a free axis whose size is the same wherever that name stands, and None
    is any size. `dtype` can also be a plain type such as `bytes`; for a dict, list or tuple,
    `parts` describes the items by key or index. What is left out is not checked. `frozen` holds
    the only value that a traced model takes in place of a number, a text or None.
    """

    dtype: torch.dtype | type | None = None
    shape: tuple[Size, ...] | None = None
    optional: bool = field(default=False, kw_only=True)
    parts: Mapping[str, "Spec"] | None = field(default=None, kw_only=True)
    frozen: tuple[Any, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in _NAMES:
            raise ValueError(f"expected a torch dtype that can be sent, or bytes, got {self.dtype}")
        if self.shape is None:
            return
        if isinstance(self.shape, str) or not all(map(_is_size, self.shape)):
            raise ValueError(f"expected a shape of sizes, names and None, got {self.shape!r}")
        object.__setattr__(self, "shape", tuple(None if s == -1 else s for s in self.shape))

    def __str__(self) -> str:
        kind = "any" if self.dtype is None else _NAMES[self.dtype].removeprefix("python.")
        if self.frozen:
            return f"always {self.frozen[0]!r}"
        if self.shape is None:
            return kind
        return f"{kind} [{', '.join('*' if size is None else str(size) for size in self.shape)}]"


@dataclass(frozen=True)
class Signature:
    """A model's inputs, in positional order, and its outputs."""

    inputs: Mapping[str, Spec] = field(default_factory=dict)
    outputs: Mapping[str, Spec] = field(default_factory=dict)
    ranges: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)  # of named axes
    takes_other_inputs: bool = False
    sizes_are_guessed: bool = False  # from examples, so the model gets the last word on them

    def __str__(self) -> str:
        untyped = [name for name, spec in self.inputs.items() if spec == Spec(optional=True)]
        typed = {name: spec for name, spec in self.inputs.items() if name not in untyped}
        rows = [
            (role, path, f"{spec}, optional" if spec.optional else str(spec))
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


def spec_of(value: object) -> Spec:
    """The narrowest description of a value. Lists vary in length, so theirs has no parts."""
    if isinstance(value, Spec):
        return value
    if isinstance(value, torch.Tensor):
        return Spec(value.dtype if value.dtype in _NAMES else None, tuple(value.shape))
    if isinstance(value, dict | tuple):
        parts = {key: spec_of(item) for key, item in items_of(value).items()}
        return Spec(dict if isinstance(value, dict) else tuple, parts=parts)
    return Spec(next((kind for kind in _PLAIN_TYPES if isinstance(value, kind)), None))


def constant_spec(value: object) -> Spec:
    """For an input that tracing has replaced with its value."""
    return Spec(spec_of(value).dtype, frozen=(value,))


def items_of(container: Any) -> dict[str, Any]:
    """A container's items under the names that `Spec.parts` uses."""
    pairs = container.items() if isinstance(container, Mapping) else enumerate(container)
    return {str(key): item for key, item in pairs}


def flat_specs(specs: Mapping[str, Spec], path: str | None = None) -> Iterator[tuple[str, Spec]]:
    for name, spec in specs.items():
        if spec.parts:
            yield from flat_specs(spec.parts, child_path(path, name))
        else:
            yield child_path(path, name), spec


def spec_to_plain(spec: Spec) -> dict[str, Any]:
    plain = {
        "dtype": spec.dtype and _NAMES[spec.dtype],
        "shape": None if spec.shape is None else list(spec.shape),
        "optional": spec.optional or None,
        "parts": None if spec.parts is None else specs_to_plain(spec.parts),
        "frozen": list(spec.frozen) or None,
    }
    return {key: item for key, item in plain.items() if item is not None}


def specs_to_plain(specs: Mapping[str, Spec]) -> dict[str, Any]:
    return {name: spec_to_plain(spec) for name, spec in specs.items()}


def specs_from_plain(plain: Mapping[str, Any], *, strict: bool = True) -> dict[str, Spec]:
    """An unknown field is a slip in a user's settings, but news from a later handler."""
    return {name: _spec_from_plain(spec, strict) for name, spec in plain.items()}


def signature_to_plain(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": specs_to_plain(signature.inputs),
        "outputs": specs_to_plain(signature.outputs),
        "ranges": {axis: list(bounds) for axis, bounds in signature.ranges.items()},
        "takes_other_inputs": signature.takes_other_inputs,
        "sizes_are_guessed": signature.sizes_are_guessed,
    }


def signature_from_plain(plain: Mapping[str, Any]) -> Signature:
    return Signature(
        specs_from_plain(plain["inputs"], strict=False),
        specs_from_plain(plain["outputs"], strict=False),
        {axis: (low, high) for axis, (low, high) in plain["ranges"].items()},
        plain["takes_other_inputs"],
        plain["sizes_are_guessed"],
    )


def _spec_from_plain(plain: Mapping[str, Any], strict: bool) -> Spec:
    known = ("dtype", "shape", "optional", "parts", "frozen")
    for key in plain if strict else ():
        if key not in known:
            raise ValueError(f"a spec has no field {quoted(key)}{suggestion(key, known)}")
    name, parts = plain.get("dtype"), plain.get("parts")
    if name is not None and name not in _BY_NAME:
        raise ValueError(f"there is no dtype {quoted(name)}{suggestion(name, _BY_NAME)}")
    return Spec(
        name and _BY_NAME[name],
        plain.get("shape"),
        optional=bool(plain.get("optional")),
        parts=None if parts is None else specs_from_plain(parts, strict=strict),
        frozen=tuple(plain.get("frozen", ())),
    )


def _is_size(size: object) -> bool:
    return size is None or isinstance(size, str) or (type(size) is int and size >= -1)
