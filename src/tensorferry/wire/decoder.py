"""Message to value, with at most one copy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorferry.errors import DecodeError, quoted
from tensorferry.wire.dtypes import to_numpy, to_torch
from tensorferry.wire.header import (
    MAX_CACHED_BYTES,
    Entry,
    Header,
    header_bytes,
    parse_header,
    remember,
)
from tensorferry.wire.lookalikes import identify
from tensorferry.wire.memory import Buffer, copy_bytes, tensor_bytes, writable_alias
from tensorferry.wire.structure import rebuild
from tensorferry.wire.tensors import Arrays, chosen_arrays

_parsed: dict[bytes, Header] = {}  # keyed by the header's bytes; shared, so never modify one


def decode(data: Buffer, *, copy: bool = True, arrays: Arrays | None = None) -> Any:
    """The value in a message, or the flat dict in any other safetensors buffer.

    Each tensor gets memory of its own. With `copy=False` the tensors share the memory of `data`
    and keep it alive; do not write to them if `data` is read-only, as `bytes` is.
    `arrays` is "torch" or "numpy"; the default is torch if that is installed.
    Raises `DecodeError` on anything but a whole, valid message.
    """
    view = _byte_view(data)
    return read_value(view, read_header(view), copy=copy, arrays=chosen_arrays(arrays))


def header_at_start(data: memoryview) -> Header:
    size = 8 + int.from_bytes(data[:8], "little")
    key = data[:size].tobytes() if size <= MAX_CACHED_BYTES else b""
    if (header := _parsed.get(key)) is None:
        header = parse_header(header_bytes(data))
        remember(_parsed, key, header, size)
    return header


def read_header(message: memoryview) -> Header:
    """The header of a message that is exactly as long as the header says."""
    header = header_at_start(message)
    if len(message) != header.message_size:
        fault = "is cut short" if len(message) < header.message_size else "has bytes after its end"
        raise DecodeError(
            f"the message {fault}: expected {header.message_size:,} bytes, got {len(message):,}"
        )
    return header


def read_value(
    message: memoryview,
    header: Header,
    *,
    copy: bool,
    copy_below: int = 0,
    arrays: Arrays = "torch",
) -> Any:
    """Without `copy`, tensors of `copy_below` bytes or more borrow the message's memory."""
    data = message[header.data_start :]
    make = _tensor if arrays == "torch" else _ndarray
    if header.lone:
        return make(data, header.lone, copy or len(data) < copy_below)
    # Each tensor must be used exactly once, or a small message could decode to a huge value.
    unused = dict(header.entries)

    def leaf(kind: str, name: str) -> Any:
        entry = unused.pop(name, None)
        if entry is None:
            fault = "more than once" if name in header.entries else "but the header lacks it"
            raise DecodeError(f"the value's structure names tensor {quoted(name)} {fault}")
        octets = data[entry.start : entry.stop]
        if kind == "tensor":
            return make(octets, entry, copy or len(octets) < copy_below)
        if entry.dtype.name != "uint8" or len(entry.shape) != 1:
            raise DecodeError(f"{quoted(name)} holds {kind}, so it has to be U8 with one axis")
        return octets.tobytes() if kind == "bytes" else _text(name, octets)

    if "value" not in header.fields:
        return {name: leaf("tensor", name) for name in header.entries}
    value = rebuild(header.fields["value"], leaf)
    if unused:
        raise DecodeError(f"tensor {quoted(next(iter(unused)))} has no place in the value")
    return value


def read_parts(tree: Any, parts: Mapping[str, tuple[Entry, memoryview]]) -> Any:
    """The value of `Message.parts`, as `decode` would give it. Its tensors borrow their memory."""

    def leaf(kind: str, name: str) -> Any:
        entry, octets = parts[name]
        if kind == "tensor":
            return _tensor(octets, entry, False)
        return octets.tobytes() if kind == "bytes" else _text(name, octets)

    return rebuild(tree, leaf)


def _tensor(octets: memoryview, entry: Entry, copy: bool) -> Any:
    import torch

    kind, shape, _, _ = entry
    dtype = to_torch(kind)
    if not octets:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if dtype is torch.bool and np.asarray(octets).max() > 1:
        # torch's kernels misbehave on any other byte, and Pillow's masks hold 255.
        octets = np.minimum(octets, 1).data
        copy = False
    if not copy:
        borrowed = torch.frombuffer(
            writable_alias(octets) if octets.readonly else octets, dtype=dtype
        )
        if not borrowed.data_ptr() % kind.width:
            return borrowed if len(shape) == 1 else borrowed.view(shape)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    copy_bytes(tensor_bytes(tensor), octets)
    return tensor


def _ndarray(octets: memoryview, entry: Entry, copy: bool) -> Any:
    dtype = to_numpy(entry.dtype.name)
    if not octets:
        return np.empty(entry.shape, dtype)
    if entry.dtype.name == "bool" and np.asarray(octets).max() > 1:
        octets = np.minimum(octets, 1).data
        copy = False
    # Unlike np.ndarray(buffer=), this keeps the view alive, so its buffer is not reused.
    borrowed = np.frombuffer(octets, dtype).reshape(entry.shape)
    return borrowed.copy() if copy or not borrowed.flags.aligned else borrowed


def _text(name: str, octets: memoryview) -> str:
    try:
        return str(octets, "utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        raise DecodeError(f"{quoted(name)} holds text that is not UTF-8: {error.reason}") from None


def _byte_view(data: Buffer) -> memoryview:
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        text = memoryview(data[:512].encode(errors="replace")) if isinstance(data, str) else None
        seems = text and identify(text)
        advice = "read files in binary mode, and take a response's .content or .prediction"
        raise DecodeError(
            f"expected bytes, got {type(data).__name__}"
            + (f" that seems to be {seems}" if seems else f"; {advice}")
        ) from None
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
