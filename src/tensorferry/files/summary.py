"""What a file holds, as plain JSON: names, dtypes, shapes, ranges and first values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from tensorferry.files.detect import Format
from tensorferry.files.readers import Contents, Record
from tensorferry.files.text.prose import media_name
from tensorferry.interop.arrays import flatten, tensor_of_numbers
from tensorferry.interop.bounds import shown
from tensorferry.interop.leaves import named_leaves
from tensorferry.interop.triton.classes import are_classes
from tensorferry.wire.dtypes import dtype_name

_FIRST_VALUES = 6
MAX_CHARS = 60
_CHUNK = 2**20  # elements converted to float64 at a time

_TITLES = {
    Format.SAFETENSORS: "safetensors",
    Format.NPY: "NumPy .npy",
    Format.NPZ: "NumPy .npz",
    Format.TORCH: "torch.save",
    Format.TENSOR_PROTO: "TensorFlow TensorProto",
    Format.WARMUP: "TF Serving warmup file",
    Format.TRITON_REQUEST: "Triton request",
    Format.TRITON_RESPONSE: "Triton response",
    Format.LIST_TEXT: "list text",
    Format.TABLE: "CSV table",
    Format.ARCHIVE: "model archive",
    Format.MEDIA: "image or sound",
}


def summarize(contents: Contents) -> dict[str, Any]:
    is_ours = any("tensorferry_version" in record.facts for record in contents.records)
    return {
        "format": "tensorferry message"
        if is_ours and contents.format is Format.SAFETENSORS
        else _TITLES[contents.format],
        "bytes": contents.size,
        "gzip": contents.gzipped,
        "records": [_record(record, contents.format) for record in contents.records],
    }


def summarize_value(value: Any) -> list[dict[str, Any]]:
    return [{"name": name, **_leaf(leaf)} for name, leaf in named_leaves(value)]


def _record(record: Record, kind: Format) -> dict[str, Any]:
    notes = [
        f"the request asks for class_count={output['class_count']} on {shown(output['name'])}, "
        "so that output will come back as strings, not as the tensor"
        for output in record.facts.get("outputs", [])
        if output["class_count"]
    ]
    notes += record.facts.get("notes", [])
    if kind in (Format.LIST_TEXT, Format.TABLE):
        error = _error_in(record.value)
        notes.append(
            "text has no dtypes, so these are found from the values"
            if error is None
            else f"this is a server's error reply: {error[:4000]}"
        )
    return {**record.facts, "values": summarize_value(record.value), "notes": notes}


def _error_in(value: Any) -> str | None:
    """Triton writes {"error": ...}, and TorchServe {"code": 500, "message": ...}."""
    fields = value if isinstance(value, dict) else {}
    message = fields.get("message") if isinstance(fields.get("code"), int) else None
    return next((text for text in (fields.get("error"), message) if isinstance(text, str)), None)


def _leaf(leaf: Any) -> dict[str, Any]:
    if isinstance(leaf, torch.Tensor):
        return {"dtype": dtype_name(leaf.dtype), "shape": list(leaf.shape), **_numbers(leaf)}
    if isinstance(leaf, dict):
        return {"dtype": "dict", "shape": [0], "first": []}
    shape, items = flatten(leaf)
    facts: dict[str, Any] = {
        "dtype": type(items[0] if items else leaf).__name__,
        "shape": list(shape),
    }
    if (numbers := tensor_of_numbers(items, set(map(type, items[:1])))) is not None:
        return facts | _numbers(numbers)
    facts["first"] = [_plain(item) for item in items[:_FIRST_VALUES]]
    if are_classes(items):
        count = shape[-1] if shape else 1
        facts["class_count"] = count
        facts["note"] = (
            "these are Triton's classification strings, value:index[:label]. The request asked "
            f"for them with class_count={count} or more; leave that out to get the tensor, which "
            "cannot be recovered from them"
        )
    return facts


def _numbers(tensor: torch.Tensor) -> dict[str, Any]:
    """The minimum and maximum skip NaN and infinity, and cover real and imaginary parts alike."""
    flat = tensor.reshape(-1)
    first = [_plain(number) for number in flat[:_FIRST_VALUES].tolist()]
    if flat.is_complex():
        flat = torch.view_as_real(flat).reshape(-1)
    ends = []
    nans = 0
    infinities = 0
    for chunk in torch.split(flat, _CHUNK):
        numbers = (chunk.double() if chunk.is_floating_point() else chunk).numpy()
        if chunk.is_floating_point():
            nans += int(np.isnan(numbers).sum())
            infinities += int(np.isinf(numbers).sum())
            numbers = numbers[np.isfinite(numbers)]
        if numbers.size:
            ends += [numbers.min().item(), numbers.max().item()]
    low, high = min(ends, default=None), max(ends, default=None)
    return {"min": low, "max": high, "nans": nans, "infinities": infinities, "first": first}


def _plain(item: Any) -> Any:
    """One element, shortened, as a value that strict JSON can hold."""
    if isinstance(item, bytes):
        if name := media_name(item):
            return f"<{name.partition(' ')[2]}, {len(item):,} bytes>"
        text = item[:MAX_CHARS].decode(errors="backslashreplace")
        return text + (f"... ({len(item):,} bytes)" if len(item) > MAX_CHARS else "")
    if isinstance(item, str):
        return item[:MAX_CHARS] + ("..." if len(item) > MAX_CHARS else "")
    if isinstance(item, complex):
        return [_plain(item.real), _plain(item.imag)]
    if isinstance(item, float) and not math.isfinite(item):
        return str(item)
    return shown(item) if isinstance(item, int) and abs(item) >= 2**64 else item
