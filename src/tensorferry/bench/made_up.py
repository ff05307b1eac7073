"""Requests made from a signature.

Floats are random, from 0 to 1. Integers are not, as they are often token ids or other indices, and
on a GPU one that is out of range ends the worker. Zero is the only index that every table has.
Either kind is then moved into its input's range of values, if that is known.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorferry.errors import Error, listed, quoted, suggestion
from tensorferry.wire.dtypes import to_numpy
from tensorferry.wire.signature import BATCH, Signature, Size, Spec, flat_specs
from tensorferry.wire.trees import child_path

Shapes = Sequence[tuple[str, tuple[int, ...]]]  # by input path; "" if --shape named no input

_SENTENCE = "The ferry crossed the harbour twice before noon, and nobody counted the passengers."
_IMAGE_SIDE = 224
_LENGTH = 32
_MAX_ELEMENTS = 2**28
_NEVER_ZERO = re.compile("mask|len|size|count|num|shape", re.IGNORECASE)
_TEXTS = re.compile("text|sentence|prompt|quer|document|passage", re.IGNORECASE)
_PLAIN: dict[object, Any] = {str: _SENTENCE, bool: False, int: 1, float: 1.0}


class TooVague(Error):
    """The signature has too little detail to make up a request."""


def guesses(signature: Signature, shapes: Shapes) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Requests with their notes, the likeliest first."""
    given = _by_path(signature, shapes)
    needed = {
        name: spec
        for name, spec in signature.inputs.items()
        if not spec.optional or any(path in given for path, _ in flat_specs({name: spec}))
    }
    # The examples included the optional tensors, and only requests like them are batched.
    usual = {n: s for n, s in signature.inputs.items() if n in needed or s.shape is not None}
    if not usual and (signature.inputs or signature.takes_other_inputs):
        raise TooVague("the model's signature describes no input")
    for inputs in [usual, needed] if needed and needed != usual else [usual]:
        for integer in (0, 1):
            maker = _Maker(signature, given, integer)
            yield {name: maker.value(name, spec) for name, spec in inputs.items()}, maker.notes()
            if not maker.has_integers:
                break


def _by_path(signature: Signature, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    specs = {path: s for path, s in flat_specs(signature.inputs) if not _is_plain(s)}
    required = [path for path, spec in specs.items() if not spec.optional] or list(specs)
    given = {}
    for path, shape in shapes:
        if not path and len(required) == 1:
            path = required[0]
        if path not in specs:
            raise Error(
                f"--shape: expected INPUT=SIZES for one of the tensors {listed(specs)}, got "
                + (f"{quoted(path)}{suggestion(path, specs)}" if path else "only sizes")
            )
        if (own := specs[path].shape) is not None and len(own) != len(shape):
            raise Error(
                f"--shape: expected {len(own)} sizes for {quoted(path)}, which is {specs[path]}, "
                f"got {len(shape)}"
            )
        given[path] = shape
    return given


class _Maker:
    """Makes the values of one request. Axes with the same name get the same size."""

    def __init__(
        self, signature: Signature, given: dict[str, tuple[int, ...]], integer: int
    ) -> None:
        self._ranges = signature.ranges
        self._given = given
        self._integer = integer
        self._random = np.random.default_rng(0)
        self._sizes = {
            axis: size
            for path, spec in flat_specs(signature.inputs)
            for axis, size in zip(spec.shape or (), given.get(path, ()))
            if isinstance(axis, str)
        }
        self._guessed: list[str] = []
        self._has_text = self.has_integers = False

    def notes(self) -> list[str]:
        notes = []
        if self._guessed:
            notes.append(
                f"the sizes of {listed(dict.fromkeys(self._guessed))} are a guess, and the "
                "figures depend on them; give --shape, or a file with a real request"
            )
        if self._has_text:
            notes.append("the text is one short sentence; for realistic figures, give a file")
        return notes

    def value(self, path: str, spec: Spec) -> Any:
        if spec.frozen:
            return spec.frozen[0]
        if spec.parts is not None:
            parts = {key: self.value(child_path(path, key), s) for key, s in spec.parts.items()}
            return parts if spec.dtype not in (list, tuple) else spec.dtype(parts.values())
        if not _is_plain(spec):
            return _clipped(spec, self._tensor(path, spec))
        if spec.dtype is list and _TEXTS.search(path):
            self._has_text = True
            return [_SENTENCE]
        if spec.dtype not in _PLAIN:
            what = "bytes, in a format" if spec.dtype is bytes else f"a {spec}, with items"
            raise TooVague(f"the input {quoted(path)} takes {what} that only its handler knows")
        self._has_text |= spec.dtype is str
        return _clipped(spec, _PLAIN[spec.dtype])

    def _tensor(self, path: str, spec: Spec) -> Any:
        shape = self._given.get(path)
        if shape is None and spec.shape is None:
            raise TooVague(
                f"the signature has no shape for {quoted(path)}; if it is a tensor, give --shape"
            )
        if shape is None:
            axes = spec.shape or ()
            shape = tuple(self._size(path, axes, index) for index in range(len(axes)))
        if math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
            raise Error(f"{quoted(path)} would have over {_MAX_ELEMENTS:,} elements; use --shape")
        name = "float32" if spec.dtype is None else str(spec).partition(" ")[0]
        if name == "uint8" and len(shape) >= 3 and not _NEVER_ZERO.search(path):  # an image
            return self._random.integers(256, size=shape, dtype=np.uint8)
        if name == "bool" or "int" in name:
            self.has_integers = True
            if name == "bool":  # True means keep in a mask, but drop in a padding mask
                return np.full(shape, ("pad" in path.lower()) == bool(self._integer))
            return np.full(shape, 1 if _NEVER_ZERO.search(path) else self._integer, name)
        floats = np.asarray(self._random.random(shape, np.float32), np.float32)
        if "mask" in path.lower():
            floats.fill(1)
        if spec.dtype is None or isinstance(spec.dtype, type):
            return floats.astype(to_numpy(name))
        import torch  # installed, as the dtype is torch's. NumPy has no bfloat16

        return torch.from_numpy(floats).to(spec.dtype)

    def _size(self, path: str, axes: Sequence[Size], index: int) -> int:
        axis = axes[index]
        if isinstance(axis, int):
            return axis
        if axis in self._sizes:
            return self._sizes[axis]
        if axis == BATCH or (index == 0 and len(axes) > 1 and BATCH not in axes):
            size = 1
        else:
            size = _IMAGE_SIDE if len(axes) == 4 and index > 0 else _LENGTH
            self._guessed.append(path)
        if axis is not None:
            low, high = self._ranges.get(axis, (0, None))
            size = self._sizes[axis] = max(low, size if high is None else min(size, high))
        return size


def _clipped(spec: Spec, value: Any) -> Any:
    """The value, clipped to the spec's range of values."""
    low, high = spec.values or (None, None)
    if low is None and high is None:
        return value
    if "int" in str(spec).partition(" ")[0]:
        low = low and math.ceil(low)
        high = high and math.floor(high)
    if isinstance(value, np.ndarray):
        return np.asarray(np.clip(value, low, high), value.dtype)
    if isinstance(value, (int, float)):
        return type(value)(np.clip(value, low, high))
    return value.clip(low, high)


def _is_plain(spec: Spec) -> bool:
    """Whether the input is known not to be a tensor. Without torch, dtypes are classes too."""
    is_class = isinstance(spec.dtype, type)
    return bool(spec.frozen) or (is_class and spec.dtype.__module__ == "builtins")
