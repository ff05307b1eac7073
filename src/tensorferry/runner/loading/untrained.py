"""Detects that a class which was given no weights would serve untrained ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from tensorferry.runner.state.parts import same_bits
from tensorferry.torch_internals import MODULE_TABLES
from tensorferry.wire.trees import child_path, children, leaves

# These have trained state that is not a parameter: packed weights, or running statistics.
_STATEFUL = ("torch.ao.", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm")


def untrained_part(model: torch.nn.Module, build: Callable[[], torch.nn.Module]) -> str | None:
    """The name of a tensor that needs training, or None. Constant buffers do not count."""
    for name, _ in model.named_parameters():
        return name
    modules = dict(model.named_modules())
    for name in model.state_dict():
        owner = modules.get(name.rpartition(".")[0])
        if any(kind.__module__.startswith(_STATEFUL) for kind in type(owner).__mro__):
            return name
    if not (arrays := dict(_arrays(model, None, set()))):
        return None
    again = dict(_arrays(build(), None, set()))
    return next((name for name in arrays if not same_values(arrays[name], again.get(name))), None)


def same_values(one: Any, other: Any) -> bool:
    """Compare two nested values bit for bit, so that NaN equals itself."""
    ones, others = leaves(one), leaves(other)
    return ones.keys() == others.keys() and all(_same(ones[key], others[key]) for key in ones)


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, np.ndarray):
        return bool(one.dtype.hasobject or one.tobytes() == other.tobytes())
    return same_bits(one, other) if torch.is_tensor(one) else repr(one) == repr(other)


def _arrays(value: Any, path: str | None, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Every tensor and array that a module holds, registered or not."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        yield str(path), value
    elif id(value) not in seen:
        seen.add(id(value))
        parts = children(value)
        if isinstance(value, torch.nn.Module):
            registered = [vars(value)[table] for table in MODULE_TABLES]
            parts = [item for group in (*registered, vars(value)) for item in group.items()]
            seen.update(map(id, registered))
        for key, item in parts:
            yield from _arrays(item, child_path(path, key), seen)
