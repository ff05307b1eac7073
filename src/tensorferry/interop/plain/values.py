"""Plain JSON to a request's value. JSON has no dtypes, so the signature supplies them.

Most values that do not fit are passed on unchanged, so that the signature's check reports them.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensorferry.errors import DecodeError, quoted
from tensorferry.interop.arrays import count_lists, flatten
from tensorferry.interop.bounds import TENSOR_ITEMS, Budget, shown, within
from tensorferry.interop.casts import NOT_FINITE, cast_tensors, json_scalar, json_tensor
from tensorferry.wire.header import BARE_NAME, MAX_NESTING
from tensorferry.wire.signature import Signature, Size, Spec, items_of, spec_of
from tensorferry.wire.trees import child_path

BASE64 = "b64"  # the key for bytes in TensorFlow Serving, and in TorchServe's envelope

_SHOWN_CHARS = 100
_NUMPYS_DEFAULTS = (torch.float64, torch.int64)  # what a list of Python's numbers becomes


class Slot(NamedTuple):
    """An input, or a part of one. The example shows what a list holds, which a spec does not."""

    path: str
    spec: Spec = Spec()
    example: Any = None

    @classmethod
    def like(cls, path: str, example: Any) -> Slot:
        return cls(path, Spec(spec_of(example).dtype), example)

    def part(self, key: str) -> Slot:
        path = child_path(self.path[:_SHOWN_CHARS], key)  # or a huge key is copied for each item
        example = items_of(self.example).get(key)
        spec = (self.spec.parts or {}).get(key)
        return Slot.like(path, example) if spec is None else Slot(path, spec, example)

    def item(self) -> Slot:
        """Any item of a list."""
        items = self.example if isinstance(self.example, list) else []
        return Slot.like(self.path, items[0] if len(set(map(type, items))) == 1 else None)


@dataclass(frozen=True)
class Inputs:
    """What a model takes. `example` has a value for some of its inputs, by name."""

    signature: Signature
    example: Mapping[str, Any]
    read_table: Callable[[bytes, Slot], Any]  # gives None for what is not CSV
    read_npy: Callable[[bytes, Budget], Any]

    def __contains__(self, name: object) -> bool:
        return name in self.signature.inputs

    def slot(self, name: str) -> Slot:
        return Slot(name, self.signature.inputs.get(name, Spec()), self.example.get(name))

    def first(self) -> Slot:
        """The input that a value without a name is for."""
        return self.slot(next(iter(self.signature.inputs), BARE_NAME))


class Caster:
    """Casts the values of one body. Raises `DecodeError`, `InvalidInput` or `TooLarge`."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self._budget = Budget()

    def request(self, document: Any) -> Any:
        """An object holds inputs by name. Anything else is the first input."""
        inputs = self.inputs
        first = self.inputs.first()
        if isinstance(document, dict):
            is_named = any(name in inputs for name in document)
            if not is_named and list(document) == [BARE_NAME]:
                document = document[BARE_NAME]
            elif is_named or not (first.spec.dtype is dict or _is_base64(document)):
                return {key: self.input(item, inputs.slot(key)) for key, item in document.items()}
        value = self.input(document, first)
        # Without a name, a dict or tuple would be taken for several inputs.
        return {first.path: value} if isinstance(value, (dict, tuple)) else value

    def input(self, value: Any, slot: Slot) -> Any:
        return self._cast(value, slot, 0)

    def npy(self, data: bytes, slot: Slot) -> Any:
        with within(f"input {quoted(slot.path)}"):
            array = self.inputs.read_npy(data, self._budget)
        return self.array(array, slot)

    def array(self, array: Any, slot: Slot) -> Any:
        """A tensor from NumPy, or its strings. Only a dtype that nobody chose is cast."""
        kind = slot.spec.dtype
        if not isinstance(array, torch.Tensor):
            return array
        if kind in (bool, int, float, list):
            self._budget.take_items(array.numel() + count_lists(array.shape))
            return self.input(array.tolist(), slot)
        if isinstance(kind, torch.dtype) and array.dtype in _NUMPYS_DEFAULTS:
            with within(f"input {quoted(slot.path)}"):
                return cast_tensors(array, kind)
        return array

    def without_batch_axis(self, tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
        raise DecodeError(
            f"input {quoted(slot.path)}: expected {slot.spec}, got the shape {list(tensor.shape)}; "
            "the batch axis is missing, so put one more [ ] around it"
        )

    def text_as_bytes(self, text: str) -> bytes:
        raise DecodeError(f'expected bytes, as {{"{BASE64}": "..."}}, got {shown(text)}')

    def _cast(self, value: Any, slot: Slot, depth: int) -> Any:
        self._budget.take_items()
        if depth > MAX_NESTING:
            raise DecodeError(f"the JSON is nested past the limit of {MAX_NESTING} levels")
        kind = slot.spec.dtype
        if value is None:
            return None
        if isinstance(value, dict) and (kind is dict or not _is_base64(value)):
            return {key: self._cast(item, slot.part(key), depth + 1) for key, item in value.items()}
        if not isinstance(value, dict) and _is_for_a_tensor(value, slot):
            self._budget.take_items(TENSOR_ITEMS)
            tensor = json_tensor(value, kind if isinstance(kind, torch.dtype) else None, slot.path)
            if _lacks_batch_axis(slot.spec.shape, tensor.shape):
                return self.without_batch_axis(tensor, slot)
            return tensor
        if isinstance(value, list):
            return self._sequence(value, slot, depth + 1)
        if not isinstance(value, dict) and not (kind is bytes and isinstance(value, str)):
            return json_scalar(value, kind, slot.path)
        with within(f"input {quoted(slot.path)}"):
            if isinstance(value, str):
                return self.text_as_bytes(value)
            return from_base64(value[BASE64])

    def _sequence(self, items: list[Any], slot: Slot, depth: int) -> Any:
        kind = slot.spec.dtype
        if kind is tuple or slot.spec.parts:
            parts = [self._cast(item, slot.part(str(i)), depth) for i, item in enumerate(items)]
            return tuple(parts) if kind is tuple else parts
        each = slot.item()
        if kind is list and each.spec.dtype is None:  # nothing suggests tensors
            each = Slot(slot.path, Spec(list))
        return [self._cast(item, each, depth) for item in items]


def from_base64(text: object) -> bytes:
    try:
        if isinstance(text, str):
            return base64.b64decode("".join(text.split()), validate=True)  # base64(1) breaks lines
    except ValueError:
        pass
    raise DecodeError(f"expected bytes in base64, got {shown(text)}")


def _is_base64(value: dict[str, Any]) -> bool:
    return len(value) == 1 and BASE64 in value


def _is_for_a_tensor(value: Any, slot: Slot) -> bool:
    if slot.spec.dtype is not None or slot.spec.shape is not None:
        return not isinstance(slot.spec.dtype, type)
    if not isinstance(value, list) or isinstance(slot.example, list):
        return False
    items = flatten(value)[1]
    kinds = set(map(type, items))
    if str in kinds and all(item in NOT_FINITE for item in items if type(item) is str):
        kinds.remove(str)
    return kinds == {bool} or bool(kinds and kinds <= {int, float})


def _lacks_batch_axis(expected: tuple[Size, ...] | None, got: tuple[int, ...]) -> bool:
    if expected is None or len(expected) != len(got) + 1:
        return False
    return all(n == size or type(size) is not int for size, n in zip(expected, (1, *got)))
