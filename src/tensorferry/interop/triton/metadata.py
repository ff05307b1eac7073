"""A signature as Triton describes a model: flat lists of named tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from tensorferry.interop.arrays import flatten
from tensorferry.interop.leaves import leaves
from tensorferry.interop.triton.tensors import datatype_of
from tensorferry.wire.signature import BATCH, Signature, Spec, flat_specs

_PLAIN = {bytes: "BYTES", str: "BYTES", bool: "BOOL", int: "INT64", float: "FP64"}
_UNKNOWN = "INVALID"  # Triton's own word for it
_ANY_BATCH = 2**31 - 1


def metadata(name: str, version: str, signature: Signature) -> dict[str, Any]:
    def tensors(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
        return [
            {"name": path, "datatype": _datatype(spec), "shape": _shape(spec)}
            for path, spec in _listed(specs)
        ]

    about = {"name": name, "versions": [version], "platform": "pytorch"}
    return about | {"inputs": tensors(signature.inputs), "outputs": tensors(signature.outputs)}


def config(name: str, signature: Signature) -> dict[str, Any]:
    """For a batching model, Triton leaves the batch axis out of `dims`."""
    batches = _has_batch_axis(signature)

    def tensor(path: str, spec: Spec) -> dict[str, Any]:
        data_type = f"TYPE_{_datatype(spec).replace('BYTES', 'STRING')}"
        return {"name": path, "data_type": data_type, "dims": _shape(spec)[batches:]}

    extra = {"format": "FORMAT_NONE"}
    return {
        "name": name,
        "platform": "pytorch",
        "backend": "tensorferry",
        "max_batch_size": batches * (signature.ranges.get(BATCH, (0, None))[1] or _ANY_BATCH),
        "input": [
            tensor(path, spec) | extra | {"optional": spec.optional}
            for path, spec in _listed(signature.inputs)
        ],
        "output": [tensor(path, spec) for path, spec in _listed(signature.outputs)],
    }


def as_tensors(value: Any) -> dict[str, Spec]:
    """Each string or number in the value, and each regular list of them, as if a tensor."""
    specs = {}
    for path, leaf in leaves(value):
        shape, items = flatten(leaf)
        if items and type(items[0]) in _PLAIN:
            specs[path] = Spec(type(items[0]), (None,) * len(shape))
    return specs


def with_lists_known(specs: Mapping[str, Spec], known: Mapping[str, Spec]) -> dict[str, Spec]:
    return {
        name: replace(known[name], optional=s.optional) if s.dtype is list and name in known else s
        for name, s in specs.items()
    }


def _has_batch_axis(signature: Signature) -> bool:
    specs = [spec for _, spec in (*_listed(signature.inputs), *_listed(signature.outputs))]
    return bool(specs) and all((spec.shape or ())[:1] == (BATCH,) for spec in specs)


def _listed(specs: Mapping[str, Spec]) -> list[tuple[str, Spec]]:
    """Without the optional parameters of which nothing is known but the name."""
    return [(path, spec) for path, spec in flat_specs(specs) if spec != Spec(optional=True)]


def _datatype(spec: Spec) -> str:
    if isinstance(spec.dtype, torch.dtype):
        return datatype_of(spec.dtype) or _UNKNOWN
    return _PLAIN.get(spec.dtype or object, _UNKNOWN)


def _shape(spec: Spec) -> list[int]:
    if spec.shape is None:
        return [1] if spec.dtype in _PLAIN else [-1]
    return [size if isinstance(size, int) else -1 for size in spec.shape]
