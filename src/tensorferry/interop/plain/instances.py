"""Instances, as Vertex AI and KServe send them: each is one row, with no batch axis.

Each becomes a request of its own. So a model that takes one file serves several, and instances
share a pass only where any other requests would.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tensorferry.errors import InvalidInput, TooLarge
from tensorferry.interop.arrays import flatten
from tensorferry.interop.bounds import shown, within
from tensorferry.interop.plain.values import Caster, Inputs, Slot, from_base64
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.signature import BATCH, Size, Spec

MAX_INSTANCES = 1000

_STOCK_KEYS = (["data"], ["body"])  # where TorchServe's own handlers look for their one input


class Instance(NamedTuple):
    value: Any
    added_axes: frozenset[Size]  # as the signature names them. A list's is None

    def prediction(self, output: Any, specs: Mapping[str, Spec]) -> Any:
        """The output, without the axis that was added to the input."""
        if not self.added_axes:
            return output
        if isinstance(output, list) and len(output) == 1:
            return output[0]
        is_named = isinstance(output, (dict, tuple))
        return self._row(output, Spec(parts=specs) if is_named else specs.get(BARE_NAME, Spec()))

    def _row(self, output: Any, spec: Spec) -> Any:
        parts = spec.parts or {}
        if isinstance(output, dict):
            return {k: self._row(item, parts.get(str(k), Spec())) for k, item in output.items()}
        if isinstance(output, tuple):
            return tuple(self._row(dict(enumerate(output)), spec).values())
        if isinstance(output, torch.Tensor) and output.shape[:1] == (1,):
            # An axis that only happens to be 1, as for a detector's boxes, has to stay.
            is_batch = not spec.shape or spec.shape[0] in {BATCH, 1, *self.added_axes}
            return output[0] if is_batch else output
        is_batch = isinstance(output, list) and len(output) == 1 and None in self.added_axes
        return output[0] if is_batch else output


def read_instances(documents: Any, inputs: Inputs) -> list[Instance]:
    if not isinstance(documents, list) or not documents:
        raise InvalidInput(f"expected a list of one or more instances, got {shown(documents)}")
    if len(documents) > MAX_INSTANCES:
        raise TooLarge(
            f"expected at most {MAX_INSTANCES:,} instances, got {len(documents):,}; split them"
        )
    caster, instances = _RowCaster(inputs), []
    for index, document in enumerate(documents):
        with within(f"instance {index}"):
            instances.append(caster.instance(document))
    return instances


class _RowCaster(Caster):
    _added: set[Size]

    def instance(self, document: Any) -> Instance:
        self._added = set()
        if isinstance(document, dict) and list(document) in _STOCK_KEYS:
            [(key, inner)] = document.items()
            document = document if key in self.inputs else inner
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
    """How deep its first element lies."""
    if isinstance(value, list):
        shape, items = flatten(value[:1])
        return len(shape) + (_rank(items[0]) if items else 0)
    return value.ndim if isinstance(value, torch.Tensor) else 0
