"""The limits on what comes from the network. Each is checked before anything is allocated."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Union

from tensorferry.errors import DecodeError, Error, TooLarge, quoted
from tensorferry.wire.header import MAX_RANK

Number = Union[bool, int, float]
Locator = Callable[[int], str]  # describes where the item at an index is, for an error

MAX_GROWTH_BYTES = 2**28  # how far a body may grow when its values are filled in or repeated
MAX_ITEMS = 2**18  # each string, list or field takes time to read, however small it is
TENSOR_ITEMS = 16  # making a tensor takes about as long as reading this many items

_MAX_ELEMENTS = 2**59  # so that strides fit 64 bits, even in an empty tensor


class Budget:
    """Limits the bytes and items of one body in total, so that many small parts cannot add up."""

    def __init__(self, max_bytes: int = MAX_GROWTH_BYTES) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._items = 0

    def take_bytes(self, count: int) -> None:
        self._bytes += count
        if self._bytes > self._max_bytes:
            raise TooLarge(
                f"expected at most {self._max_bytes:,} bytes of data once unpacked, got "
                f"{self._bytes:,} or more; store the values in full and uncompressed, or use fewer"
            )

    def take_items(self, count: int = 1) -> None:
        self._items += count
        if self._items > MAX_ITEMS:
            raise TooLarge(
                f"expected at most {MAX_ITEMS:,} strings, lists and other small parts, got "
                f"{self._items:,} or more; use fewer, or put them in dense tensors"
            )


def checked_shape(shape: object) -> tuple[int, ...]:
    if isinstance(shape, (list, tuple)) and len(shape) > MAX_RANK:
        raise DecodeError(f"rank {len(shape):,} is over the limit of {MAX_RANK}")
    if not isinstance(shape, (list, tuple)) or not all(type(n) is int and n >= 0 for n in shape):
        raise DecodeError(f"expected a shape of sizes from 0 up, got {shown(shape)}")
    if max(shape, default=0) >= _MAX_ELEMENTS or math.prod(n or 1 for n in shape) >= _MAX_ELEMENTS:
        raise TooLarge(f"shape {shown(shape)} is too large for any tensor")
    return tuple(shape)


def shown(value: object) -> str:
    """An untrusted value as short text, for an error message."""
    try:
        return quoted(value) if isinstance(value, str) else quoted(value).replace('"', "")
    except ValueError:  # Python will not print an int of thousands of digits
        return "a huge number"


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Prefix any tensorferry error from the block with `place`."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from None
