"""The `tf.train.Example`s of a classify or regress request, as one value with a batch axis."""

from __future__ import annotations

from typing import Any

import torch

from tensorferry.errors import DecodeError, quoted
from tensorferry.interop.arrays import tensor_from
from tensorferry.interop.bounds import Budget, within
from tensorferry.interop.protobuf import ProtoFields

_PLAIN, _WITH_CONTEXT = 1, 2
_BYTES, _FLOATS, _INTS = 1, 2, 3


def batch_of(request_input: ProtoFields) -> dict[str, Any]:
    """Each feature as `[examples, values]`, or as a list by example if their lengths differ."""
    has_context = _WITH_CONTEXT in request_input
    listing = request_input.message(_WITH_CONTEXT if has_context else _PLAIN)
    context = _features(listing.message(2)) if has_context else {}
    examples = [_features(example) for example in listing.messages(1)]
    if not examples:
        raise DecodeError("expected a request with at least one tf.train.Example, got none")
    batch = {}
    for name in dict.fromkeys(name for features in (*examples, context) for name in features):
        with within(f"feature {quoted(name)}"):
            listing.budget.take_items(len(examples))
            column = [features.get(name, context.get(name)) for features in examples]
            batch[name] = _column(column, listing.budget)
    return batch


def _features(example: ProtoFields) -> dict[str, ProtoFields]:
    return example.message(1).mapping(1)


def _column(features: list[ProtoFields | None], budget: Budget) -> Any:
    kinds = {kind for kind in (_BYTES, _FLOATS, _INTS) for f in features if f and kind in f}
    if len(kinds) > 1:
        raise DecodeError("expected one of bytes, floats and integers in all examples, got a mix")
    kind = kinds.pop() if kinds else _BYTES
    # The context's feature is one object in every row, so it is parsed once.
    lists = {feature: feature.message(kind) for feature in dict.fromkeys(features) if feature}
    if kind == _BYTES:
        return [_strings(lists[feature], budget) if feature else [] for feature in features]

    dtype = torch.float32 if kind == _FLOATS else torch.int64
    octets = {
        feature: values.fixed(1, 4) if kind == _FLOATS else values.varints(1).view("u1").data
        for feature, values in lists.items()
    }
    rows = [octets[feature] if feature else memoryview(b"") for feature in features]
    budget.take_bytes(sum(map(len, rows)) - sum(map(len, octets.values())))  # before they repeat
    if len(set(map(len, rows))) > 1:
        return [tensor_from(row, dtype, (len(row) // dtype.itemsize,), budget) for row in rows]
    shape = len(rows), len(rows[0]) // dtype.itemsize
    return tensor_from(memoryview(b"".join(rows)), dtype, shape, budget)


def _strings(values: ProtoFields, budget: Budget) -> list[bytes]:
    blobs = values.blobs(1)
    budget.take_items(len(blobs))
    budget.take_bytes(sum(map(len, blobs)))
    return [blob.tobytes() for blob in blobs]
