"""What the code that intercepts torch's operators needs to know of them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

INDEX_DTYPES = (torch.int32, torch.int64)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """A fused kernel hides its operators, and torch.compile gives up for good on a watched call."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        if hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:  # before torch 2.6
            stack.callback(torch.compiler.reset)
        yield


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch.inference_mode(), torch._C._DisableTorchDispatch():
        yield


def name_of(operator: Any) -> str:
    """The same for an operator's in-place form, and for each backend's."""
    name: str = operator.overloadpacket.__name__.strip("_")
    return re.sub(r"^(native|cudnn|miopen|mkldnn|fused|unsafe)_", "", name)


def schema(operator: Any) -> list[Any]:
    arguments: list[Any] = operator._schema.arguments
    return arguments


def by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {argument.name: argument.default_value for argument in schema(operator)}
    return defaults | dict(zip(defaults, args)) | kwargs


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_composite(operator: Any) -> bool:
    """Whether torch builds it from other operators."""
    name = operator.name()
    return bool(torch._C._dispatch_has_kernel(name)) and bool(
        torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)
    )


def in_parts(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a composite operator as the others that it is built from."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)
