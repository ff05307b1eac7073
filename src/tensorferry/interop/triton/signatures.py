"""Maps a signature to Triton's flat lists of named tensors, and those tensors to a value."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from tensorferry.errors import InvalidInput, quoted
from tensorferry.interop.arrays import flatten
from tensorferry.interop.leaves import named_leaves
from tensorferry.interop.triton.tensors import datatype_of
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.signature import BATCH, Signature, Spec, flat_specs
from tensorferry.wire.trees import child_path

_PYTHON_DATATYPES = {bytes: "BYTES", str: "BYTES", bool: "BOOL", int: "INT64", float: "FP64"}
_UNKNOWN = "INVALID"  # Triton's own word for it
_ANY_BATCH = 2**31 - 1
_ANYTHING = Spec()


def metadata(name: str, version: str, signature: Signature) -> dict[str, Any]:
    def tensors(specs: Mapping[str, Spec]) -> list[dict[str, Any]]:
        return [
            {"name": path, "datatype": _datatype(spec), "shape": _shape(spec)}
            for path, spec in _described(specs)
        ]

    about = {"name": name, "versions": [version], "platform": "pytorch"}
    return about | {"inputs": tensors(signature.inputs), "outputs": tensors(signature.outputs)}


def config(
    name: str, signature: Signature, *, yields: bool = False, takes_sequences: bool = False
) -> dict[str, Any]:
    """For a batching model, Triton leaves the batch axis out of `dims`."""
    batches = _has_batch_axis(signature)

    def tensor(path: str, spec: Spec) -> dict[str, Any]:
        data_type = f"TYPE_{_datatype(spec).replace('BYTES', 'STRING')}"
        dims = _shape(spec)[batches:]
        return {"name": path, "data_type": data_type, "dims": dims, "is_shape_tensor": False}

    of_input = {"format": "FORMAT_NONE", "allow_ragged_batch": False}
    of_output = {"label_filename": ""}
    return {
        "name": name,
        "platform": "pytorch",
        "backend": "tensorferry",
        "max_batch_size": batches * (signature.ranges.get(BATCH, (0, None))[1] or _ANY_BATCH),
        "input": [
            tensor(path, spec) | of_input | {"optional": spec.optional}
            for path, spec in _described(signature.inputs)
        ],
        "output": [tensor(path, spec) | of_output for path, spec in _described(signature.outputs)],
        "parameters": {},
        **({"model_transaction_policy": {"decoupled": True}} if yields else {}),
        **({"sequence_batching": {}} if takes_sequences else {}),
    }


def as_tensors(value: Any) -> dict[str, Spec]:
    """A tensor-like spec for each string or number in the value, and each regular list of them."""
    specs = {}
    for path, leaf in named_leaves(value):
        shape, items = flatten(leaf)
        if items and type(items[0]) in _PYTHON_DATATYPES:
            specs[path] = Spec(type(items[0]), (None,) * len(shape))
    return specs


def with_lists_known(specs: Mapping[str, Spec], known: Mapping[str, Spec]) -> dict[str, Spec]:
    return {
        name: replace(known[name], optional=s.optional) if s.dtype is list and name in known else s
        for name, s in specs.items()
    }


def _has_batch_axis(signature: Signature) -> bool:
    specs = [spec for _, spec in (*_described(signature.inputs), *_described(signature.outputs))]
    return bool(specs) and all((spec.shape or ())[:1] == (BATCH,) for spec in specs)


def _described(specs: Mapping[str, Spec]) -> list[tuple[str, Spec]]:
    """The flat specs, without optional parameters of which only the name is known."""
    return [(path, spec) for path, spec in flat_specs(specs) if spec != Spec(optional=True)]


def _datatype(spec: Spec) -> str:
    if isinstance(spec.dtype, torch.dtype):
        return datatype_of(spec.dtype) or _UNKNOWN
    return _PYTHON_DATATYPES.get(spec.dtype or object, _UNKNOWN)


def _shape(spec: Spec) -> list[int]:
    if spec.shape is None:
        return [1] if spec.dtype in _PYTHON_DATATYPES else [-1]
    return [size if isinstance(size, int) else -1 for size in spec.shape]


def value_of(
    tensors: Mapping[str, Any], signature: Signature, takes_text: Callable[[str], bool]
) -> Any:
    """Build a request's value. What does not fit is left for the signature's check to report."""
    specs = dict(flat_specs(signature.inputs))
    if list(tensors) == [BARE_NAME] and BARE_NAME not in specs:
        name, spec = next(iter(specs.items()), (BARE_NAME, _ANYTHING))
        return _as_specified(name, tensors[BARE_NAME], spec, takes_text)
    rest = {n: _as_specified(n, t, specs.get(n, _ANYTHING), takes_text) for n, t in tensors.items()}
    return _nested(signature.inputs, rest, None) | rest


def keeps_tensors(signature: Signature) -> bool:
    """Whether `value_of` leaves each tensor a tensor."""
    specs = flat_specs(signature.inputs)
    return not any(spec.dtype in (bool, int, float, list) for _, spec in specs)


def _nested(specs: Mapping[str, Spec], rest: dict[str, Any], path: str | None) -> dict[str, Any]:
    """Takes "state.0" and "state.1" out of `rest`, and makes them a tuple named "state"."""
    found: dict[str, Any] = {}
    for name, spec in specs.items():
        child = child_path(path, name)
        if child in rest:
            found[name] = rest.pop(child)
        elif spec.parts and (parts := _nested(spec.parts, rest, child)):
            if spec.dtype not in (tuple, list):
                found[name] = parts
            elif missing := [child_path(child, key) for key in spec.parts if key not in parts]:
                raise InvalidInput(f"inputs: missing {', '.join(map(quoted, missing))}")
            else:
                found[name] = (tuple if spec.dtype is tuple else list)(parts.values())
    return found


def _as_specified(name: str, value: Any, spec: Spec, takes_text: Callable[[str], bool]) -> Any:
    """Triton has only tensors, so a tensor of one element stands for a str or a number."""
    if isinstance(value, torch.Tensor):
        if spec.dtype in (bool, int, float) and value.numel() == 1:
            return value.item()
        return value.tolist() if spec.dtype is list else value
    if spec.dtype in (bytes, str) and len(items := flatten(value)[1]) == 1:
        [value] = items
    if spec.dtype is str or (spec.dtype is not bytes and takes_text(name)):
        try:
            return _as_text(value)
        except UnicodeDecodeError as error:
            raise InvalidInput(f"input {quoted(name)}: expected UTF-8 text: {error}") from None
    return value


def _as_text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else [_as_text(item) for item in value]
