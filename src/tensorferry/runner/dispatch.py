"""Helpers for the code that intercepts torch's operators with a dispatch mode."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from tensorferry.torch_internals import schema_of, tree_leaves

INDEX_DTYPES = (torch.int32, torch.int64)
# Before torch 2.6, the only way to run a compiled function eagerly is to discard its code.
KEEPS_COMPILED = hasattr(torch.compiler, "set_stance")


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Turn off TorchScript's fusion and torch.compile.

    A fused kernel hides its operators, and torch.compile never again compiles a function that it
    has seen under a dispatch mode.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        if KEEPS_COMPILED:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:
            stack.callback(torch.compiler.reset)
        yield


def name_of(operator: Any) -> str:
    """The operator's name, without the parts that mark an in-place or backend-specific variant."""
    name: str = operator.overloadpacket.__name__.strip("_")
    return re.sub(r"^(native|cudnn|miopen|mkldnn|fused|unsafe)_", "", name)


def by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in schema_of(operator).arguments}
    return defaults | dict(zip(defaults, args)) | kwargs


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
