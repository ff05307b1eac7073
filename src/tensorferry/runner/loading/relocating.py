"""Loads a `torch.export` program onto any device, whichever it was traced on."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from tensorferry.runner.loading.views import replace_views_with_reshapes
from tensorferry.torch_internals import device_readers

_PATCHING = threading.RLock()  # or two threads could undo their patches in the wrong order


@contextlib.contextmanager
def loading_onto(device: torch.device) -> Iterator[None]:
    """Give `torch.export.load` a `map_location`, so that it never uses the GPU it was saved on.

    Every device in the graph and its weights is read as `device`. Pickled values, such as the
    example, are loaded onto the CPU.
    """
    readers = device_readers()

    def read_device(original: object, saved: object) -> torch.device:
        return device

    with _PATCHING, contextlib.ExitStack() as patches:
        for module, name in readers:
            patches.enter_context(_in_this_thread(module, name, read_device))
        patches.enter_context(_in_this_thread(torch, "load", _load_to_cpu))
        yield


def _load_to_cpu(load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return load(f, map_location or "cpu", *args, **kwargs)


def _in_this_thread(owner: object, name: str, wrapper: Callable[..., Any]) -> Any:
    """A patch that other threads do not notice. `wrapper` gets the original function first."""
    original, thread = getattr(owner, name), threading.get_ident()

    def patched(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, patched)


def finish_moving(program: Any, device: torch.device) -> None:
    """Move the tensors that `loading_onto` left elsewhere, and make the views work on `device`."""
    for tensors in (program.state_dict, program.constants):
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor) and tensor.device != device:
                moved = tensor.detach().to(device)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                tensors[name] = (
                    torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
                )
    replace_views_with_reshapes(program.graph_module)
