"""What modules remember between calls, so that examples and trials leave no trace in it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

_MAX_PARAMETER_BYTES = 2**20  # larger ones are taken for weights, which are not worth a copy
_MACHINERY = frozenset(vars(torch.nn.Module()))
_LIBRARIES = ("torch", "transformers")  # their flags and lists go with hooks, which stay
_PLAIN = (type(None), int, float, str, bytes)
_ABSENT = object()


class State:
    """A copy of some modules' buffers, small parameters and attributes."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._roots = list(modules)
        self._saved: dict[str, _Saved] = {}
        for number, root in enumerate(self._roots):
            for path, module in root.named_modules(prefix=f"module{number}" if number else ""):
                for name, value in _attributes(module).items():
                    self._saved[f"{path}.{name}".lstrip(".")] = _Saved(module, name, value)

    def changes(self) -> list[str]:
        """The names of what is different now."""
        return list(self._differences(State(self._roots)))

    @torch.inference_mode()
    def restore(self) -> None:
        now = State(self._roots)
        for path in self._differences(now):
            if path in self._saved:
                self._saved[path].restore()
            else:
                delattr(now._saved[path].module, now._saved[path].name)

    def _differences(self, other: State) -> Iterable[str]:
        for path in {**self._saved, **other._saved}:
            ours, theirs = (getattr(s._saved.get(path), "contents", _ABSENT) for s in (self, other))
            if not _equal(ours, theirs):
                yield path


class _Saved:
    """One attribute. It is restored in place, as compiled code may hold on to its tensors."""

    def __init__(self, module: torch.nn.Module, name: str, value: Any) -> None:
        self.module, self.name = module, name
        self._steps: list[Callable[[], object]] = []
        self.contents = self._copy(value, frozenset())
        self._steps.append(functools.partial(setattr, module, name, value))

    def restore(self) -> None:
        for step in self._steps:
            step()

    def _copy(self, value: Any, outer: frozenset[int]) -> Any:
        if isinstance(value, torch.Tensor) and _is_dense(value):
            tensor = value.detach().to("cpu", copy=True)
            self._steps.append(lambda: _refill_tensor(value, tensor))
            return tensor
        if isinstance(value, np.ndarray) and value.flags.writeable:
            array = value.copy()
            self._steps.append(lambda: np.copyto(value, array))
            return array.tobytes()
        if id(value) in outer or not isinstance(value, (dict, list, set, tuple, collections.deque)):
            return value if isinstance(value, (*_PLAIN, np.generic)) else None
        items = list(value.items() if isinstance(value, dict) else value)
        if not isinstance(value, tuple):
            add = getattr(value, "update" if isinstance(value, (dict, set)) else "extend")
            self._steps += [
                value.clear,
                lambda: add(dict(items) if isinstance(value, dict) else items),
            ]
        return [self._copy(item, outer | {id(value)}) for item in items]


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    if isinstance(module, torch.jit.ScriptModule):
        found = dict(torch._C._jit_debug_module_iterators(module._c)["named_attributes"])  # type: ignore[attr-defined]
    else:
        in_library = type(module).__module__.partition(".")[0] in _LIBRARIES
        found = {n: v for n, v in vars(module).items() if not in_library or _is_numeric(v)}
        small = {n: p for n, p in module._parameters.items() if p is not None and _is_small(p)}
        found |= {**small, **module._buffers}
    return {
        name: value
        for name, value in found.items()
        if name not in _MACHINERY and not callable(value) and not _is_script_weight(module, value)
    }


def _is_script_weight(module: torch.nn.Module, value: Any) -> bool:
    is_weight = torch.is_tensor(value) and value.requires_grad and not _is_small(value)
    return isinstance(module, torch.jit.ScriptModule) and (
        is_weight or isinstance(value, torch.ScriptObject)
    )


def _is_numeric(value: Any) -> bool:
    return torch.is_tensor(value) or type(value) in (int, float)


def _is_small(tensor: torch.Tensor) -> bool:
    return _is_dense(tensor) and tensor.nbytes <= _MAX_PARAMETER_BYTES


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def _refill_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.shape != saved.shape:
        tensor.resize_(saved.shape)
    if not _equal(tensor.cpu(), saved):
        tensor.copy_(saved)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        alike = (first.shape, first.dtype) == (second.shape, second.dtype)
        return alike and torch.equal(_bits(first), _bits(second))
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_equal, first, second))
    return first is second or (type(first) is type(second) and bool(first == second))


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """So that NaN equals itself."""
    return tensor.detach().flatten().contiguous().view(torch.uint8)
