"""Instances, as Vertex AI and KServe send them: each is one row, with no batch axis.

Each instance becomes a request of its own. So a model that takes one file can serve several, and
instances are batched by the same rules as any other requests.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import torch

from tensorferry.errors import InvalidInput, TooLarge, listed
from tensorferry.interop.arrays import flatten
from tensorferry.interop.bounds import shown, within
from tensorferry.interop.plain.values import Caster, Inputs, Slot, from_base64
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.signature import BATCH, Size, Spec
from tensorferry.wire.trees import Path

MAX_INSTANCES = 1000
BODY_FIELDS = ("data", "body")  # where TorchServe's own handlers look for their one input


class Instance(NamedTuple):
    value: Any
    added_axes: frozenset[Size]  # by their names in the signature, or None for a list

    def prediction(self, output: Any, specs: Mapping[str, Spec], row_lists: Set[Path]) -> Any:
        """The output, without the axis that was added to the input."""
        if not self.added_axes:
            return output
        is_named = isinstance(output, (dict, tuple))
        spec = Spec(parts=specs) if is_named else specs.get(BARE_NAME, Spec())
        return self._row(output, (), spec, row_lists)

    def _row(self, output: Any, path: Path, spec: Spec, row_lists: Set[Path]) -> Any:
        parts = spec.parts or {}
        if isinstance(output, dict):
            return {
                key: self._row(item, (*path, key), parts.get(str(key), Spec()), row_lists)
                for key, item in output.items()
            }
        if isinstance(output, tuple):
            return tuple(self._row(dict(enumerate(output)), path, spec, row_lists).values())
        if isinstance(output, torch.Tensor) and output.shape[:1] == (1,):
            # An axis that only happens to be 1, as for a detector's boxes, has to stay.
            is_batch = not spec.shape or spec.shape[0] in {BATCH, 1, *self.added_axes}
            return output[0] if is_batch else output
        is_batch = path in row_lists and isinstance(output, list) and len(output) == 1
        return output[0] if is_batch else output


def row_lists_in(output: Any, rows: int, path: Path = ()) -> set[Path]:
    """The paths at which an example's output has a list with one item for each input row.

    A reply's own length does not show this, as a list of tags may happen to hold one item. Nor does
    an example of one row, unless the item is itself a collection, as a detector's is.
    """
    if isinstance(output, (dict, tuple)):
        items = output.items() if isinstance(output, dict) else enumerate(output)
        return {found for key, item in items for found in row_lists_in(item, rows, (*path, key))}
    if not isinstance(output, list) or not 0 < rows == len(output):
        return set()
    return {path} if rows > 1 or isinstance(output[0], (dict, list, torch.Tensor)) else set()


def instances_in(envelope: dict[str, Any]) -> Any:
    """Refuses any other key that asks for something, such as Vertex AI's `parameters`."""
    given = {key: value for key, value in envelope.items() if value not in (None, "", [], {})}
    if given.get("signature_name") == "serving_default":  # TensorFlow Serving's default
        del given["signature_name"]
    if others := [key for key in given if key != "instances"]:
        raise InvalidInput(
            f'expected only "instances", got {listed(others)} too; put each value that the model '
            "takes into every instance"
        )
    return envelope["instances"]


def read_instances(documents: Any, inputs: Inputs) -> list[Instance]:
    if not isinstance(documents, list) or not documents:
        raise InvalidInput(f"expected a list of one or more instances, got {shown(documents)}")
    if len(documents) > MAX_INSTANCES:
        raise TooLarge(
            f"expected at most {MAX_INSTANCES:,} instances, got {len(documents):,}; split them"
        )
    caster = _RowCaster(inputs)
    instances = []
    for index, document in enumerate(documents):
        with within(f"instance {index}"):
            instances.append(caster.instance(document))
    return instances


class _RowCaster(Caster):
    _added: set[Size]

    def instance(self, document: Any) -> Instance:
        self._added = set()
        if isinstance(document, dict) and len(document) == 1:
            [(key, inner)] = document.items()
            if key in BODY_FIELDS and key not in self.inputs:
                document = inner
        return Instance(self.request(document), frozenset(self._added))

    def input(self, value: Any, slot: Slot) -> Any:
        if (
            slot.spec.dtype is list
            and value is not None
            and _rank(value) < _rank(slot.example or [])
        ):
            self._added.add(None)
            value = [value]
        cast = super().input(value, slot)
        is_unshaped = isinstance(cast, torch.Tensor) and slot.spec.shape is None
        return self.without_batch_axis(cast, slot) if is_unshaped else cast

    def without_batch_axis(self, tensor: torch.Tensor, slot: Slot) -> torch.Tensor:
        self._added.add(slot.spec.shape[0] if slot.spec.shape else BATCH)
        return tensor[None]

    def text_as_bytes(self, text: str) -> bytes:
        return from_base64(text)  # as TorchServe's image handlers take it


def _rank(value: Any) -> int:
    """How many lists or axes enclose the value's first element."""
    if isinstance(value, list):
        shape, items = flatten(value[:1])
        return len(shape) + (_rank(items[0]) if items else 0)
    return value.ndim if isinstance(value, torch.Tensor) else 0
