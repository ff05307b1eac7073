"""Message to value, with at most one copy."""

import functools
from typing import Any

import numpy as np
import torch

from tensorferry.errors import DecodeError, quoted
from tensorferry.wire.header import Entry, Header, header_bytes, parse_header
from tensorferry.wire.lookalikes import identify
from tensorferry.wire.memory import TO_TORCH, Buffer, Octets, address, tensor_bytes, writable_alias
from tensorferry.wire.structure import rebuild

# A service sees the same few headers again and again. Their parsed forms are never changed.
_MAX_CACHED_HEADER = 4096
_parse_cached = functools.lru_cache(maxsize=256)(parse_header)


def decode(data: Buffer, *, copy: bool = True) -> Any:
    """The value in a message, or the flat dict in any other safetensors buffer.

    Each tensor gets memory of its own. With `copy=False` the tensors share the memory of `data`
    and keep it alive; do not write to them if `data` is read-only, as `bytes` is.
    Raises `DecodeError` on anything but a whole, valid message.
    """
    view = _byte_view(data)
    return read_value(view, read_header(view), copy=copy)


def read_header(message: memoryview) -> Header:
    """The header of a message that is exactly as long as the header says."""
    text = header_bytes(message)
    header = _parse_cached(text) if len(text) <= _MAX_CACHED_HEADER else parse_header(text)
    if len(message) != header.message_size:
        fault = "is cut short" if len(message) < header.message_size else "has bytes after its end"
        raise DecodeError(
            f"the message {fault}: expected {header.message_size:,} bytes, got {len(message):,}"
        )
    return header


def read_value(message: memoryview, header: Header, *, copy: bool, copy_below: int = 0) -> Any:
    """Without `copy`, tensors of `copy_below` bytes or more borrow the message's memory."""
    data = np.frombuffer(message, np.uint8, offset=header.data_start)
    # Each tensor is used exactly once: none is lost, and a small message cannot unfold hugely.
    unused = dict(header.entries)

    def leaf(kind: str, name: str) -> Any:
        entry = unused.pop(name, None)
        if entry is None:
            fault = "more than once" if name in header.entries else "but the header lacks it"
            raise DecodeError(f"the value's structure names tensor {quoted(name)} {fault}")
        octets = data[entry.start : entry.stop]
        if kind == "tensor":
            return _tensor(octets, entry, copy or octets.size < copy_below)
        if entry.dtype.name != "uint8" or len(entry.shape) != 1:
            raise DecodeError(f"{quoted(name)} holds {kind}, so it has to be U8 with one axis")
        return octets.tobytes() if kind == "bytes" else _text(name, octets)

    if "value" not in header.fields:
        return {name: leaf("tensor", name) for name in header.entries}
    value = rebuild(header.fields["value"], leaf)
    if unused:
        raise DecodeError(f"tensor {quoted(next(iter(unused)))} has no place in the value")
    return value


def _tensor(octets: Octets, entry: Entry, copy: bool) -> torch.Tensor:
    dtype = TO_TORCH[entry.dtype]
    if not octets.size:
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    if dtype is torch.bool and octets.max() > 1:
        # torch's kernels misbehave on any other byte, and Pillow's masks hold 255.
        octets, copy = np.minimum(octets, 1), False
    if copy or address(octets) % entry.dtype.width:
        tensor = torch.empty(entry.shape, dtype=dtype, device="cpu")
        # A plain memcpy: torch's own copy wakes its thread pool, which then spins.
        tensor_bytes(tensor)[:] = octets
        return tensor
    if not octets.flags.writeable:
        octets = writable_alias(octets)
    return torch.frombuffer(octets, dtype=dtype).view(entry.shape)


def _text(name: str, octets: Octets) -> str:
    try:
        return str(octets.data, "utf-8", "surrogatepass")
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
