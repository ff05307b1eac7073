"""Checks indices before an operator gets them, so that a bad one raises as it does on the CPU.

On a GPU, a bad index triggers a device-side assert, after which the process cannot use the device
again. Each check synchronises the device, so only the trials at startup use this module.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tensorferry.runner import dispatch
from tensorferry.torch_internals import (
    TorchDispatchMode,
    is_composite,
    run_decomposed,
    tree_leaves,
    unwatched,
)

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
        if is_composite(func) and any(map(_is_index, tree_leaves((args, kwargs)))):
            with self:  # such as cross_entropy, whose parts do the indexing
                return run_decomposed(func, args, kwargs)
        for pattern, check in _CHECKS.items():
            if re.fullmatch(pattern, name):
                with unwatched():
                    check(dispatch.by_name(func, args, kwargs))
        return func(*args, **kwargs)


def _is_index(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in dispatch.INDEX_DTYPES


def _check_range(index: Any, size: int, *, wraps: bool = False) -> None:
    if _is_index(index) and index.numel():
        for value in map(int, torch.aminmax(index)):
            if not -size * wraps <= value < size:
                raise IndexError(f"the index {value} does not fit a size of {size}")


def _check_embedding(arguments: Arguments) -> None:
    _check_range(arguments["indices"], len(arguments["weight"]))
    if (offsets := arguments.get("offsets")) is not None:
        _check_range(offsets, len(arguments["indices"]) + 1)
        _check_range(offsets.diff(), len(arguments["indices"]) + 1)


def _check_subscript(arguments: Arguments) -> None:
    sizes = list(arguments["self"].shape)
    for index in arguments["indices"]:
        if sizes:
            _check_range(index, sizes[0], wraps=True)
        # a boolean mask covers several axes
        del sizes[: 1 if index is None or _is_index(index) else index.ndim]


def _check_along_axis(arguments: Arguments, *, wraps: bool = False) -> None:
    tensor = arguments["self"]
    _check_range(
        arguments["index"], tensor.size(arguments["dim"]) if tensor.ndim else 1, wraps=wraps
    )


def _check_class_targets(arguments: Arguments) -> None:
    scores = arguments["self"]
    target = arguments["target"]
    _check_range(target[target != arguments["ignore_index"]], scores.size(min(scores.ndim - 1, 1)))


def _check_masked_scatter(arguments: Arguments) -> None:
    mask, _ = torch.broadcast_tensors(arguments["mask"], arguments["self"])  # type: ignore[no-untyped-call]
    _check_range(mask.sum(), arguments["source"].numel() + 1)


def _check_assertion(arguments: Arguments) -> None:
    if not arguments["self"].all():
        raise RuntimeError(arguments.get("assert_msg") or "an assertion in the model failed")


_CHECKS: dict[str, Callable[[Arguments], None]] = {
    r"embedding(_bag(_forward_only)?)?": _check_embedding,
    r"index|index_put(_impl)?": _check_subscript,
    r"gather|scatter(_add|_reduce)?|index_(select|add|copy|reduce)": _check_along_axis,
    "index_fill": lambda arguments: _check_along_axis(arguments, wraps=True),
    "take|put": lambda arguments: _check_range(
        arguments["index"], arguments["self"].numel(), wraps=True
    ),
    "nll_loss(2d)?_forward": _check_class_targets,
    "masked_scatter": _check_masked_scatter,
    "assert_async": _check_assertion,
}
