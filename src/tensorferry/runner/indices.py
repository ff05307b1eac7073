"""Checks indices before an operator gets them, so that a bad one raises as it does on the CPU.

On a GPU it is a device-side assert, after which the process can never use the device again. Each
check waits for the device, so this is for trials and not for requests.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tensorferry.runner import dispatch

Arguments = Mapping[str, Any]


@contextlib.contextmanager
def checked() -> Iterator[None]:
    with dispatch.uncompiled(), _Checking():
        yield


class _Checking(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True  # such as torch.cond, which run unchecked

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten":
            return func(*args, **kwargs)
        name = dispatch.name_of(func)
        if dispatch.is_composite(func) and any(map(_is_index, tree_leaves((args, kwargs)))):
            with self:  # such as cross_entropy, whose parts do the indexing
                return dispatch.in_parts(func, args, kwargs)
        for pattern, check in _CHECKS.items():
            if re.fullmatch(pattern, name):
                with dispatch.unwatched():
                    check(dispatch.by_name(func, args, kwargs))
        return func(*args, **kwargs)


def _is_index(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in dispatch.INDEX_DTYPES


def _within(index: Any, size: int, *, wraps: bool = False) -> None:
    if _is_index(index) and index.numel():
        for value in map(int, torch.aminmax(index)):
            if not -size * wraps <= value < size:
                raise IndexError(f"the index {value} does not fit a size of {size}")


def _table(given: Arguments) -> None:
    _within(given["indices"], len(given["weight"]))
    if (offsets := given.get("offsets")) is not None:
        _within(offsets, len(given["indices"]) + 1)
        _within(offsets.diff(), len(given["indices"]) + 1)


def _subscript(given: Arguments) -> None:
    sizes = list(given["self"].shape)
    for index in given["indices"]:
        if sizes:
            _within(index, sizes[0], wraps=True)
        del sizes[: 1 if index is None or _is_index(index) else index.ndim]  # a mask spans several


def _along_axis(given: Arguments, *, wraps: bool = False) -> None:
    tensor = given["self"]
    _within(given["index"], tensor.size(given["dim"]) if tensor.ndim else 1, wraps=wraps)


def _classes(given: Arguments) -> None:
    scores, target = given["self"], given["target"]
    _within(target[target != given["ignore_index"]], scores.size(min(scores.ndim - 1, 1)))


def _one_for_each(given: Arguments) -> None:
    mask, _ = torch.broadcast_tensors(given["mask"], given["self"])  # type: ignore[no-untyped-call]
    _within(mask.sum(), given["source"].numel() + 1)


def _asserted(given: Arguments) -> None:
    if not given["self"].all():
        raise RuntimeError(given.get("assert_msg") or "an assertion of the model's failed")


_CHECKS: dict[str, Callable[[Arguments], None]] = {
    r"embedding(_bag(_forward_only)?)?": _table,
    r"index|index_put(_impl)?": _subscript,
    r"gather|scatter(_add|_reduce)?|index_(select|add|copy|reduce)": _along_axis,
    "index_fill": lambda given: _along_axis(given, wraps=True),
    "take|put": lambda given: _within(given["index"], given["self"].numel(), wraps=True),
    "nll_loss(2d)?_forward": _classes,
    "masked_scatter": _one_for_each,
    "assert_async": _asserted,
}
