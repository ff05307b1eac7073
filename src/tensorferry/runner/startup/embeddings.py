"""Guesses an input's range of values from the size of the embedding table that it indexes.

The range is only a guess, as another request may take another branch. On a GPU it is enforced, so a
range that is too narrow refuses valid requests. An input therefore gets a range only if, in every
example, all of it reaches the table unchanged before the model's Python code has read any value
that it could branch on.
"""

from __future__ import annotations

import contextlib
import copy
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tensorferry.runner import dispatch
from tensorferry.runner.batching.flow.owners import uniform
from tensorferry.runner.batching.flow.watcher import Stop, Watcher
from tensorferry.runner.dispatch import INDEX_DTYPES
from tensorferry.runner.startup.discovery import Inputs, Run
from tensorferry.wire import trees
from tensorferry.wire.signature import Signature, Spec, flat_specs, items_of

_KEEPS_VALUES = re.compile(
    "reshape|(un)?flatten|(un)?squeeze|t|transpose|permute|expand"
    "|contiguous|clone|detach|alias|to|to_copy"
)


class _Lookup(NamedTuple):
    size: int  # of the table
    step: int


def with_ranges(
    signature: Signature, examples: Sequence[Inputs], run: Run, largest_table: int
) -> Signature:
    """Fill in `values` in the specs that lack it. `run` must not copy its inputs.

    A non-tensor input may select between tables. If the model has such an input, only a table with
    at least `largest_table` rows gives a range, because no other table could allow more.
    """
    specs = [spec for _, spec in flat_specs(signature.inputs)]
    if not any(spec.dtype in INDEX_DTYPES and spec.values is None for spec in specs):
        return signature
    has_options = signature.takes_other_inputs or not all(
        spec.frozen or isinstance(spec.dtype, torch.dtype) for spec in specs
    )
    each: dict[str, list[int]] = {}
    for example in examples:
        for path, size in _table_sizes(example, run).items():
            is_plain = size >= largest_table or not has_options
            each.setdefault(".".join(map(str, path)), []).append(size if is_plain else 0)
    sizes = {path: max(found) for path, found in each.items() if all(found)}
    return replace(signature, inputs=_filled(signature.inputs, sizes))


def without_doubtful_ranges(signature: Signature, examples: Sequence[Inputs]) -> Signature:
    """Drop guessed ranges if no example gives some input, which might make other values valid."""
    if signature.takes_other_inputs or not _are_given(signature.inputs, examples):
        return replace(signature, inputs=_without_guesses(signature.inputs))
    return signature


def _are_given(specs: Mapping[str, Spec], examples: Sequence[Inputs]) -> bool:
    for name, spec in specs.items():
        given = [example[name] for example in examples if example.get(name) is not None]
        if not given and not spec.frozen:
            return False
        if spec.parts and not _are_given(spec.parts, list(map(items_of, given))):
            return False
    return True


def _without_guesses(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    return {
        name: replace(
            spec,
            parts=spec.parts and _without_guesses(spec.parts),
            values=None if spec.values_are_guessed else spec.values,
            values_are_guessed=False,
        )
        for name, spec in specs.items()
    }


def _filled(
    specs: Mapping[str, Spec], sizes: Mapping[str, int], outer: str | None = None
) -> dict[str, Spec]:
    filled = dict(specs)
    for name, spec in specs.items():
        path = trees.child_path(outer, name)
        if spec.parts:
            filled[name] = replace(spec, parts=_filled(spec.parts, sizes, path))
        elif path in sizes and spec.dtype in INDEX_DTYPES and spec.values is None:
            filled[name] = replace(spec, values=(0, sizes[path] - 1), values_are_guessed=True)
    return filled


def _table_sizes(example: Inputs, run: Run) -> dict[trees.Path, int]:
    """The size of the table that each integer input indexes, or 0 if there is no clear one."""
    tracer = _LookupTracer()
    with contextlib.suppress(Exception):
        tracer.follow(example, run)
    sizes = dict.fromkeys(tracer.paths, 0)
    for path, lookup in tracer.lookups.items():
        try:
            _LookupTracer(stop_at=lookup.step).follow(example, run)
        except Exception:  # the model lets a bad index raise, so the range applies
            sizes[path] = lookup.size
    return sizes


def _keeps_values(name: str, args: Any, result: Any) -> bool:
    if name == "slice":
        return tuple(args[2:]) in ((), (0, sys.maxsize))
    if name == "view":  # a view can also reinterpret the bytes as another dtype
        return bool(result.dtype == args[0].dtype)
    return bool(_KEEPS_VALUES.fullmatch(name)) and result.dtype in INDEX_DTYPES


def _takes_all(subscript: Any) -> bool:
    parts = subscript if isinstance(subscript, tuple) else (subscript,)
    return all(
        part is None or part is ... or (isinstance(part, slice) and part.stop is None)
        for part in parts
    )


class _LookupTracer(Watcher):
    def __init__(self, stop_at: int | None = None) -> None:
        super().__init__(stop_at=stop_at)
        self.paths: list[trees.Path] = []
        self.lookups: dict[trees.Path, _Lookup] = {}  # the smallest table for each
        # By id: each tensor that holds exactly an input's values, that input's path, and the step
        # that last wrote to the tensor.
        self._copies: dict[int, tuple[torch.Tensor, trees.Path, int]] = {}

    def follow(self, example: Inputs, run: Run) -> None:
        inputs = copy.deepcopy(example)
        for path, leaf in trees.leaves(inputs).items():
            if isinstance(leaf, torch.Tensor):
                self.label(leaf, uniform(1, leaf.ndim), [path])
                if leaf.dtype in INDEX_DTYPES:
                    self.paths.append(path)
                    self._copies[id(leaf)] = leaf, path, 0
        with self.watching():
            run(inputs)

    def call_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().call_function(function, args, kwargs)
        if getattr(function, "__name__", "") == "__getitem__" and not _takes_all(args[1]):
            # x[:, :512] drops values from a long request, but runs no operator on a short example.
            self._copies.pop(id(result), None)
        return result

    def call_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.reads and self.stop is None:  # Python has read a value, so ignore later lookups
            raise Stop
        name = dispatch.name_of(operator)
        looks_up = name in ("embedding", "embedding_bag")  # these take the table first
        source = self._path_of(args[1 if looks_up else 0]) if args else None
        result = super().call_operator(operator, args, kwargs)
        if source is None:
            return result
        if looks_up:
            lookup = _Lookup(args[0].shape[0], len(self.steps))
            self.lookups[source] = min(lookup, self.lookups.get(source, lookup))
        elif _keeps_values(name, args, result):
            self._copies[id(result)] = result, source, self.shadow(result).written_at
        return result

    def _path_of(self, tensor: Any) -> trees.Path | None:
        if id(tensor) not in self._copies:
            return None
        _, path, written_at = self._copies[id(tensor)]
        return path if self.shadow(tensor).written_at == written_at else None
