"""Converts a value to and from a JSON tree whose leaves name tensors."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorferry.errors import DecodeError, EncodeError, quoted
from tensorferry.wire.header import BARE_NAME, MAX_NESTING, METADATA
from tensorferry.wire.tensors import Array, is_array
from tensorferry.wire.trees import CONTAINERS, child_path

_MAX_INLINE_TEXT = 1024
_MAX_PLAIN_INT = 2**53  # past this, some JSON readers round
_HEX_INT = re.compile("[+-]?(0[xX])?[0-9a-fA-F]+")
_HEX_FLOAT = re.compile("[0-9a-fA-F]{16}")
_KEY_TYPES = (str, int, float, type(None))


def unwrapped(value: Any) -> Any:
    """Unwrap `{"tensor": x}`, which is how formats that require names store a single tensor."""
    is_bare = isinstance(value, dict) and len(value) == 1 and BARE_NAME in value
    return value[BARE_NAME] if is_bare else value


class Flattened:
    """A value taken apart: its `tree`, and the `arrays` that the tree names."""

    def __init__(self, value: object) -> None:
        self.arrays: dict[str, Array] = {}
        self.tree = self._node(value, None, 0)

    def _node(self, value: object, path: str | None, depth: int) -> Any:
        if is_array(value):
            return {"tensor": self._add(value, path)}
        if value is None:
            return None
        if isinstance(value, str):
            if len(value) <= _MAX_INLINE_TEXT and _is_unicode(value):
                return str.__str__(value)
            return {"str": self._add_bytes(value.encode(errors="surrogatepass"), path)}
        if isinstance(value, (bytes, bytearray)):
            return {"bytes": self._add_bytes(value, path)}
        if isinstance(value, np.generic):
            return {"tensor": self._add(np.asarray(value), path)}
        if isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if abs(value) <= _MAX_PLAIN_INT else {"int": hex(value)}
        if isinstance(value, float):
            return (
                float(value) if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
            )
        if not isinstance(value, CONTAINERS):
            raise EncodeError(
                f"{_place(path)} is a {type(value).__name__}, which cannot be sent; use a tensor, "
                "a NumPy array, bytes, str, a number, None, or a dict, list or tuple of these"
            )
        if depth == MAX_NESTING:
            raise EncodeError(
                f"{_place(path)} is nested past the limit of {MAX_NESTING} levels, or holds itself"
            )
        if isinstance(value, Mapping):
            return {"dict": [self._pair(key, item, path, depth) for key, item in value.items()]}
        items = [self._node(item, child_path(path, i), depth + 1) for i, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items

    def _pair(self, key: object, item: object, path: str | None, depth: int) -> list[Any]:
        if isinstance(key, np.generic):
            key = key.item()
        if not isinstance(key, _KEY_TYPES):
            raise EncodeError(
                f"{_place(path)} has a key of type {type(key).__name__}; "
                "keys can be str, int, float, bool or None"
            )
        huge = isinstance(key, int) and abs(key) > 2**64  # str() may refuse these
        value = self._node(item, child_path(path, "int" if huge else key), depth + 1)
        return [self._node(key, child_path(path, "key"), depth + 1), value]

    def _add_bytes(self, data: bytes | bytearray, path: str | None) -> str:
        return self._add(np.frombuffer(data, np.uint8), path)

    def _add(self, array: Array, path: str | None) -> str:
        name = BARE_NAME if path is None else path.encode(errors="backslashreplace").decode()
        while name in self.arrays or name == METADATA:
            name = f"{name}~{len(self.arrays)}"
        self.arrays[name] = array
        return name


def rebuild(node: Any, leaf: Callable[[str, str], Any], depth: int = 0) -> Any:
    """The value of a tree. `leaf(kind, name)` supplies each tensor, bytes or long str."""
    if isinstance(node, dict) and len(node) == 1:
        [(kind, content)] = node.items()
    elif isinstance(node, dict):
        raise _malformed(node)
    elif isinstance(node, list):
        kind = "list"
        content = node
    else:
        return node

    if kind in ("tensor", "bytes", "str") and isinstance(content, str):
        return leaf(kind, content)
    if kind == "int" and isinstance(content, str) and _HEX_INT.fullmatch(content):
        return int(content, 16)
    if kind == "float" and isinstance(content, str) and _HEX_FLOAT.fullmatch(content):
        return struct.unpack(">d", bytes.fromhex(content))[0]
    if kind not in ("list", "tuple", "dict") or not isinstance(content, list):
        raise _malformed(node)
    if depth == MAX_NESTING:
        raise DecodeError(f"the value is nested past the limit of {MAX_NESTING} levels")
    if kind == "dict":
        return _rebuild_dict(content, leaf, depth + 1)
    items = [rebuild(item, leaf, depth + 1) for item in content]
    return tuple(items) if kind == "tuple" else items


def _rebuild_dict(pairs: list[Any], leaf: Callable[[str, str], Any], depth: int) -> dict[Any, Any]:
    result = {}
    for pair in pairs:
        if not isinstance(pair, list) or len(pair) != 2:
            raise _malformed(pair)
        key = rebuild(pair[0], leaf, depth)
        if not isinstance(key, _KEY_TYPES):
            raise DecodeError(f"a dict has a key of type {type(key).__name__}")
        if key in result:
            raise DecodeError(f"a dict has the key {quoted(pair[0])} more than once")
        result[key] = rebuild(pair[1], leaf, depth)
    return result


def _malformed(node: object) -> DecodeError:
    return DecodeError(f"the value's structure has a malformed part: {quoted(node)}")


def _place(path: str | None) -> str:
    return "the value" if path is None else quoted(path)


def _is_unicode(text: str) -> bool:
    """False for text with lone surrogates, such as some file names, which JSON would alter."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
