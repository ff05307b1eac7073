"""Triton's classification extension: an output's largest values, as `value:index[:label]`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Union

import numpy as np
import torch

from tensorferry.errors import InvalidInput, TooLarge
from tensorferry.interop.arrays import Strings
from tensorferry.interop.bounds import MAX_ITEMS
from tensorferry.wire.dtypes import dtype_name

Labels = Union[Mapping[str, str], Sequence[str], None]
"""Names of classes: in order, or by the index as text, as in TorchServe's index_to_name.json."""

_CLASS = re.compile(rb"-?(?:\d+(?:\.\d{6})?|inf|nan):\d+(?::.*)?", re.DOTALL)


def top_classes(
    array: torch.Tensor | Strings, count: int, labels: Labels, *, batched: bool
) -> Strings:
    """Rank the flattened output, or each row. Ties go to the lower index, and NaN comes last."""
    if isinstance(array, Strings) or array.dtype is torch.bool or array.is_complex():
        got = "strings" if isinstance(array, Strings) else dtype_name(array.dtype)
        raise InvalidInput(f"class_count needs real numbers to rank, got {got}; leave it out")
    rows = tuple(array.shape[:1]) if batched else ()
    width = math.prod(array.shape[len(rows) :])
    count = min(count, width)
    if (total := math.prod(rows) * count) > MAX_ITEMS:
        raise TooLarge(f"expected at most {MAX_ITEMS:,} classes, got {total:,}; lower class_count")

    is_float = array.is_floating_point()
    host = array.cpu().double() if is_float else array
    scores = host.reshape(math.prod(rows), width).numpy(force=True)
    # For integers ~ reverses the order, and unlike negation it cannot overflow.
    order = np.argsort(-scores if is_float else ~scores, kind="stable")[:, :count]
    best = np.take_along_axis(scores, order, axis=1)
    items = []
    for score, index in zip(best.ravel().tolist(), order.ravel().tolist()):
        text = f"{score:.6f}:{index}" if is_float else f"{score}:{index}"
        label = _label(labels, index)
        items.append((text if label is None else f"{text}:{label}").encode(errors="replace"))
    return Strings((*rows, count), items)


def are_classes(items: Sequence[object]) -> bool:
    return bool(items) and all(type(item) is bytes and _CLASS.fullmatch(item) for item in items)


def _label(labels: Labels, index: int) -> str | None:
    if isinstance(labels, Mapping):
        return labels.get(str(index))
    return labels[index] if labels and index < len(labels) else None
