""" "List text" is nested lists and dicts, written as JSON or as Python prints them."""

from __future__ import annotations

import itertools
import json
import math
import re
from typing import Any

import torch

from tensorferry.errors import EncodeError
from tensorferry.files.disk import FileBudget, unicode_text
from tensorferry.interop.json_text import json_keys, load_json, object_end
from tensorferry.wire.tensors import map_tensors
from tensorferry.wire.trees import walk

_STRING = re.compile(rb"""("[^"]*"|'[^'"\\]*')""")
_OBJECT_START = re.compile(rb'\{\s*(\}|"[^"]*"\s*:)')
_WORDS = {
    b"True": b"true",
    b"False": b"false",
    b"None": b"null",
    b"nan": b"NaN",
    b"inf": b"Infinity",
}


def parse_list_text(data: bytes) -> Any:
    """The lists and dicts, with their numbers as they were written."""
    return load_json(_as_json(unicode_text(data).encode()))


def is_one_object(text: str) -> bool:
    """Whether the text is one JSON object, unlike a prompt that only starts with {name} or JSON.

    An object that is never closed counts as one, so that the JSON reader reports the mistake.
    """
    spelled = _as_json(text.strip().encode())
    return bool(_OBJECT_START.match(spelled)) and object_end(spelled) in (None, len(spelled))


def write_list_text(value: Any) -> bytes:
    def listed(tensor: torch.Tensor) -> Any:
        if tensor.is_complex():
            raise EncodeError("list text has no complex numbers; choose a binary format")
        # Even an empty tensor makes many lists: shape [n, 0] makes n of them.
        FileBudget().take_items(math.prod(itertools.takewhile(bool, tensor.shape)))
        return tensor.tolist()

    try:
        if any(isinstance(part, dict) and json_keys(part) is None for _, part in walk(value)):
            raise EncodeError("two of the keys would be the same in JSON; choose safetensors")
        return json.dumps(map_tensors(value, listed)).encode() + b"\n"
    except TypeError:
        raise EncodeError("list text cannot hold bytes; choose a binary format") from None
    except ValueError:
        raise EncodeError("list text cannot hold so long a number; choose safetensors") from None


def _as_json(text: bytes) -> bytes:
    """Python's spellings, changed to JSON's wherever they are not inside a string."""
    if b"'" not in text and not any(word in text for word in _WORDS):
        return text
    # \\ and \" become \u escapes, so that every remaining " starts or ends a string.
    parts = _STRING.split(text.replace(b"\\\\", b"\\u005c").replace(b'\\"', b"\\u0022"))
    for index, part in enumerate(parts):
        if index % 2:
            part = b'"' + part[1:-1] + b'"'
        else:
            for python, spelling in _WORDS.items():
                part = part.replace(python, spelling)
        parts[index] = part
    return b"".join(parts)
