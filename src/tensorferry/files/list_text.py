"""What `tolist()` leaves behind: JSON, or the way Python prints lists and dicts."""

import json
import re
from typing import Any

import torch

from tensorferry.errors import DecodeError, EncodeError
from tensorferry.files.casting import index_in, natural_tensor
from tensorferry.files.text import decode_text
from tensorferry.interop import arrays
from tensorferry.interop.bounds import TENSOR_ITEMS, Budget
from tensorferry.interop.json_text import MAX_JSON_VALUES, check_json_size, parse_json
from tensorferry.wire.header import MAX_NESTING
from tensorferry.wire.tensors import map_tensors
from tensorferry.wire.trees import child_path

_STRING = re.compile(rb"""("[^"]*"|'[^'"\\]*')""")
_WORDS = {
    b"True": b"true",
    b"False": b"false",
    b"None": b"null",
    b"nan": b"NaN",
    b"inf": b"Infinity",
}


def parse_list_text(data: bytes, budget: Budget) -> Any:
    """The lists and dicts, with their numbers as they were written."""
    text = decode_text(check_json_size(data)).encode()
    return parse_json(_as_json(text, budget))


def write_list_text(value: Any) -> bytes:
    def listed(tensor: torch.Tensor) -> Any:
        if tensor.is_complex():
            raise EncodeError("list text has no complex numbers; choose a binary format")
        size = 1
        for axis in tensor.shape:  # an empty tensor can still be many lists
            if (size := size * axis) > MAX_JSON_VALUES:
                raise EncodeError(
                    f"list text holds at most {MAX_JSON_VALUES:,} values, got shape "
                    f"{list(tensor.shape)}; choose a binary format"
                )
        return tensor.tolist()

    try:
        return json.dumps(map_tensors(value, listed)).encode() + b"\n"
    except TypeError:
        raise EncodeError("list text cannot hold bytes; choose a binary format") from None
    except ValueError:
        raise EncodeError("list text cannot hold so long a number; choose safetensors") from None


def _as_json(text: bytes, budget: Budget) -> bytes:
    """Python's spellings, changed to JSON's wherever they are not inside a string."""
    if b"'" not in text and not any(word in text for word in _WORDS):
        return text
    budget.take_items((text.count(b"'") + text.count(b'"')) // 2)
    # Spelled this way, an escape hides no quotation mark.
    parts = _STRING.split(text.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022"))
    for index, part in enumerate(parts):
        if index % 2:
            part = b'"' + part[1:-1] + b'"'
        else:
            for python, spelling in _WORDS.items():
                part = part.replace(python, spelling)
        parts[index] = part
    return b"".join(parts)


def with_tensors(
    node: Any, budget: Budget, decimals: torch.dtype | None, path: str | None = None, depth: int = 0
) -> Any:
    """Regular lists of numbers become tensors; everything else stays as it is."""
    if not isinstance(node, list | dict):
        return node
    if depth >= MAX_NESTING:
        raise DecodeError(f"the text is nested past the limit of {MAX_NESTING} levels")
    if isinstance(node, dict):
        budget.take_items(1 + len(node))
        return {
            key: with_tensors(item, budget, decimals, child_path(path, key[:80]), depth + 1)
            for key, item in node.items()
        }
    shape, items = arrays.flatten(node)
    budget.take_items(TENSOR_ITEMS)
    tensor = natural_tensor(items, index_in(path, shape), decimals)
    if tensor is not None:
        return tensor.view(shape)
    budget.take_items(len(items))
    inner = [
        with_tensors(item, budget, decimals, child_path(path, index), depth + len(shape))
        for index, item in enumerate(items)
    ]
    return arrays.nest(inner, shape, budget)
