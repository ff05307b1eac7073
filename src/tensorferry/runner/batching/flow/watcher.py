"""Watches one pass of a model: labels what each operator makes, and notes what Python reads."""

from __future__ import annotations

import contextlib
import hashlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.overrides import TorchFunctionMode

from tensorferry.runner import dispatch
from tensorferry.runner.batching.flow import escapes, onnx, operators
from tensorferry.runner.batching.flow.operators import Operation, owners_of_results
from tensorferry.runner.batching.flow.owners import NOBODY, SEVERAL, Shadow, overall, uniform
from tensorferry.runner.loading.onnx import OnnxModel, run_graph
from tensorferry.torch_internals import (
    TorchDispatchMode,
    is_alias_of,
    is_composite,
    run_decomposed,
    schema_of,
    tree_leaves,
    unwatched,
)

_CONSTANTS = ("lift_fresh", "lift_fresh_copy")  # how torch.tensor(...) hands over its result
# These read a tensor's values without calling an operator.
_READERS = {
    *("tolist", "numpy", "__array__", "__dlpack__", "apply_", "map_", "__repr__"),
    *("data_ptr", "storage", "untyped_storage", "__reduce_ex__"),
}
_LIST_READERS = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Read(NamedTuple):
    """A point at which the model's Python code read a value that depends on the requests."""

    step: int
    owner: int
    mixed_at: int | None
    fingerprint: int
    sources: frozenset[Any]
    answer: bool | None  # the value, if it was a single boolean
    trend: int  # see `Shadow`


class Stop(IndexError, torch.linalg.LinAlgError):  # type: ignore[name-defined,misc]
    """Ends a pass at a chosen step, as a bad value would. Its traceback shows the model's line."""


class Watcher:
    """A step is one operator as the model's code called it."""

    def __init__(self, flipped: Iterable[int] = (), stop_at: int | None = None) -> None:
        """A boolean whose fingerprint is in `flipped` is inverted before the model gets it."""
        self.steps: list[str] = []
        self.reads: list[Read] = []
        self.fallible: list[int] = []  # the steps at which one request's values can cause an error
        self.escapes: list[str] = []  # the code that got work and cannot be watched
        self.flipped = set(flipped)
        self._stop_at = stop_at
        self._shadows: weakref.WeakKeyDictionary[Any, Shadow] = weakref.WeakKeyDictionary()
        self._assumed_weights: list[weakref.ref[Any]] = []  # no watched operator made them
        self._requests = 0
        self._depth = 0
        self.largest = 0  # the elements in the largest tensor that was made from the requests
        self.stop: Stop | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _intercepting(self), escapes.noting(self.escapes.append):
            yield

    def label(self, tensor: torch.Tensor, owners: torch.Tensor, sources: Iterable[Any]) -> None:
        shadow = Shadow(hash((len(self.steps), *sources)), frozenset(sources))
        self._shadows[tensor.untyped_storage()] = shadow
        shadow.write(tensor, owners)
        self._requests = max(self._requests, int(owners.max()))

    def shadow(self, tensor: torch.Tensor) -> Shadow:
        if not _is_strided(tensor):
            return Shadow(0)  # `_note_results` treats a request's data in these as read
        storage = tensor.untyped_storage()
        if storage not in self._shadows and _is_number(tensor):
            self._shadows[storage] = Shadow(hash(repr(tensor.item())))
        elif storage not in self._shadows:
            self._shadows[storage] = Shadow(id(storage))
            self._assumed_weights.append(weakref.ref(storage))
        return self._shadows[storage]

    def owners(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.shadow(tensor).read(tensor)

    def fingerprint(self, value: Any) -> int:
        """Equal in two passes only if both computed the value in the same way."""
        return hash(tuple(map(self._leaf_fingerprint, tree_leaves(value))))

    def has_missed_a_tensor(self) -> bool:
        """Whether code that cannot be watched made a tensor.

        A tensor that no watched operator made is assumed to be a weight. If it has been freed
        since, it was not one.
        """
        return any(storage() is None for storage in self._assumed_weights)

    def call_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is run_graph:
            self._begin_step("the ONNX graph")
            with unwatched():
                return self._follow_graph(*args)
        name = getattr(function, "__name__", "")
        taken = args[:1] if name in _READERS else args[1:2] if name == "tensor_split" else ()
        if name in _LIST_READERS:
            taken = [data for data in (*args, *kwargs.values()) if isinstance(data, (list, tuple))]
        if tensors := dispatch.tensors_in(taken):
            self._begin_step(f"{name}()")
            with unwatched():
                self._note_read(tensors, 0, None)
        return function(*args, **kwargs)

    def call_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._depth:
            self._begin_step(str(operator.overloadpacket))
        arguments = dispatch.by_name(operator, args, kwargs)
        if is_composite(operator) and not operators.is_followed_whole(operator, arguments):
            self._depth += 1
            try:
                with _Operators(self):
                    return run_decomposed(operator, args, kwargs)
            finally:
                self._depth -= 1
        result = operator(*args, **kwargs)
        with unwatched():
            return self._follow(operator, arguments, result)

    def _begin_step(self, name: str) -> None:
        self.steps.append(name)
        if len(self.steps) == self._stop_at:
            self.stop = Stop()
            raise self.stop

    def _follow(self, operator: Any, arguments: dict[str, Any], result: Any) -> Any:
        name = dispatch.name_of(operator)
        if name in _CONSTANTS:
            fingerprint = hash((result.dtype, repr(result.tolist())))
            self._shadows[result.untyped_storage()] = Shadow(fingerprint)
            return result
        declared = schema_of(operator).arguments
        written = dispatch.tensors_in([arguments[a.name] for a in declared if _is_written(a)])
        inputs = {a.name: arguments[a.name] for a in declared if not a.is_out}
        if torch.Tag.inplace_view in operator.tags or _is_view(result, inputs, written):
            return result
        made = dispatch.tensors_in(result)
        made += [tensor for tensor in written if not any(tensor is other for other in made)]
        known = {id(tensor): self.owners(tensor) for tensor in dispatch.tensors_in(inputs)}
        call = Operation(operator, inputs, made, lambda tensor: known[id(tensor)])
        fingerprint = hash((operator, self.fingerprint(inputs)))
        owner = overall(known.values())
        if owner != NOBODY and operators.can_fail_on_values(call):
            self.fallible.append(len(self.steps))
        self._note_results(call, written, owner, fingerprint)
        if result is None or _asks_only_of_the_shape(name):
            return result
        answer = result if isinstance(result, bool) else None
        self._note_read(operators.read_by_python(call), fingerprint, answer)
        return not result if fingerprint in self.flipped else result

    def _follow_graph(self, model: OnnxModel, inputs: dict[str, Any]) -> list[Any]:
        results = run_graph(model, inputs)
        self.largest = sys.maxsize  # the sizes inside the graph are not known
        for result, owners in zip(results, onnx.owners_of_outputs(model, inputs, self.owners)):
            if isinstance(result, torch.Tensor):
                shadow = Shadow(self.fingerprint(inputs), frozenset([model]))
                self._shadows[result.untyped_storage()] = shadow
                shadow.write(result, owners(result.ndim) if owners else uniform(NOBODY))
        return results

    def _note_results(
        self, call: Operation, written: list[torch.Tensor], owner: int, fingerprint: int
    ) -> None:
        sources, mixed_at = self._origin(call.tensors)
        is_plain = owner == NOBODY or not call.results
        trends = [self.shadow(tensor).trend for tensor in call.tensors]
        trend = operators.trend_of(call, trends, self._requests) if owner == SEVERAL else 0
        each = [uniform(NOBODY)] * len(call.results) if is_plain else owners_of_results(call)
        for number, (tensor, owners) in enumerate(zip(call.results, each)):
            if not _is_strided(tensor):
                self._note_read(call.tensors, fingerprint, None)
                continue
            is_new = not any(tensor is other for other in written)
            if is_new:
                self._shadows[tensor.untyped_storage()] = Shadow(0)
            shadow = self.shadow(tensor)
            shadow.fingerprint = hash((shadow.fingerprint, fingerprint, number))
            shadow.sources |= sources
            shadow.written_at = len(self.steps)
            shadow.trend = trend if is_new else 0
            self.largest = max(self.largest, 0 if is_plain else tensor.numel())
            if (owners == SEVERAL).any():
                shadow.mixed_at = shadow.mixed_at or mixed_at or len(self.steps)
            if owners.any() or not is_new:
                shadow.write(tensor, owners)

    def _note_read(
        self, tensors: list[torch.Tensor], fingerprint: int, answer: bool | None
    ) -> None:
        owner = overall(map(self.owners, tensors))
        if owner == NOBODY:
            return
        sources, mixed_at = self._origin(tensors)
        trend = self.shadow(tensors[0]).trend if len(tensors) == 1 else 0
        step = len(self.steps)
        self.reads.append(Read(step, owner, mixed_at, fingerprint, sources, answer, trend))

    def _origin(self, tensors: list[torch.Tensor]) -> tuple[frozenset[Any], int | None]:
        """The inputs that the tensors depend on, and the first step that mixed requests in one."""
        shadows = [self.shadow(tensor) for tensor in tensors]
        sources = frozenset().union(*(shadow.sources for shadow in shadows))
        return sources, min((s.mixed_at for s in shadows if s.mixed_at), default=None)

    def _leaf_fingerprint(self, leaf: Any) -> object:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf) if not isinstance(leaf, torch.ScriptObject) else hash(leaf)
        if not _is_strided(leaf):
            return id(leaf)
        place = leaf.shape, leaf.stride(), leaf.storage_offset(), leaf.dtype
        return self.shadow(leaf).fingerprint, place


class _Interceptor(Protocol):
    def call_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def call_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...


@contextlib.contextmanager
def _intercepting(interceptor: _Interceptor) -> Iterator[None]:
    """Send torch's functions, and the operators that they call, through the interceptor."""
    with dispatch.uncompiled(), _Functions(interceptor), _Operators(interceptor):
        yield


class _Functions(TorchFunctionMode):
    def __init__(self, watcher: _Interceptor) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watcher.call_function(func, args, kwargs or {})


class _Operators(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, watcher: _Interceptor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watcher = watcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watcher.call_operator(func, args, kwargs or {})


def _is_number(tensor: torch.Tensor) -> bool:
    """Whether this may be a Python number, which TorchScript wraps without calling an operator."""
    return not tensor.ndim and tensor.is_cpu and tensor.dtype in (torch.int64, torch.float64)


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _is_view(result: Any, inputs: dict[str, Any], written: list[torch.Tensor]) -> bool:
    made = dispatch.tensors_in(result)
    given = dispatch.tensors_in(inputs)
    if written or not made or not given:
        return False
    return all(is_alias_of(tensor, given[0]) for tensor in made)


def _asks_only_of_the_shape(name: str) -> bool:
    return name.startswith(("sym_", "is_same_size", "is_contiguous", "is_pinned"))


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def path_of(run: Callable[[], Any]) -> tuple[str, Any]:
    """A digest of the operators that `run` calls, and its result. Far cheaper than watching."""
    recorder = _Recorder()
    with _intercepting(recorder), escapes.noting(recorder.steps.append):
        result = run()
    return hashlib.sha256(" ".join(recorder.steps).encode()).hexdigest()[:16], result


class _Recorder:
    def __init__(self) -> None:
        self.steps: list[str] = []

    def call_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (name := getattr(function, "__name__", "")) in _READERS:
            self.steps.append(name)
        return function(*args, **kwargs)

    def call_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.steps.append(operator.name())
        return operator(*args, **kwargs)
