"""Loads an AOTInductor package, and checks each request before the compiled code gets it.

Compiled code checks nothing: a wrong dtype, size or stride gives wrong numbers or reads out of
bounds. The package records most of what it was compiled for, but not the values of non-tensor
inputs, nor guards on free sizes such as `n % 4 == 0`. For those, only what the examples use is
known to be safe.
"""

from __future__ import annotations

import json
import math
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Optional

import torch

from tensorferry.errors import Error, InvalidInput
from tensorferry.runner.loading import versions
from tensorferry.runner.loading.graph import FrozenCall, GraphModel, axis_name
from tensorferry.torch_internals import load_aot_package, treespec_loads
from tensorferry.wire.signature import BATCH, Signature, Size, Spec, constant_spec

Shapes = tuple[tuple[int, ...], ...]
_SizeRange = tuple[int, Optional[int]]


class _CompiledInput(NamedTuple):
    """One input tensor, as the compiler recorded it."""

    dtype: torch.dtype
    sizes: list[int | _SizeRange]
    symbols: dict[int, str]  # the free axes from which the code reads a size
    formulas: dict[int, str]  # each axis's size, such as 4L*s69, where the code states them
    order: list[int]  # of the axes in memory, outermost first


class AotModel(GraphModel):
    def __init__(self, path: Path, device: torch.device) -> None:
        versions.require("2.9", "an AOTInductor package", "pack the model in another format")
        self._tensors = _read_inputs(path)
        self.device = _device_for(path, device)
        self._path = path
        self.load_code()
        structure = treespec_loads(self._compiled.loader.get_call_spec()[0])
        self._call = FrozenCall(structure, ())
        self._constants: dict[int, Any] = {}
        self._names: dict[Any, str] = {}
        self._shapes: list[list[Size]] = []  # None where a size follows from others
        self._examples_shapes: set[Shapes] = set()
        self._limited_axes: list[tuple[int, int]] = []  # free axes limited to the examples' sizes
        self._allowed_sizes: set[tuple[int, ...]] = {()}
        self._runs_examples = True
        self.signature = Signature(self._call.specs([Spec()] * structure.num_leaves))
        self._knows_constants = structure.num_leaves == len(self._tensors)
        if self._knows_constants:
            self._describe(None)

    def load_code(self) -> None:
        """Load the package afresh, which is the only way to reset the buffers inside it."""
        self._compiled: Any = None  # so that its memory is free for the new one
        index = -1 if self.device.index is None else self.device.index
        with self._path.open("rb") as file:
            self._compiled = load_aot_package(file, index)

    def finish_examples(self, *, sizes_are_declared: bool) -> None:
        """Call this once the examples have run. Declared sizes are trusted without a check."""
        self._runs_examples = False
        if not self._knows_constants:
            raise Error(
                "this AOTInductor package does not record the values of its non-tensor inputs; "
                "add an example with the non-tensor values that it was compiled with"
            )
        self._limited_axes = self._axes_to_limit(sizes_are_declared)
        if self._limited_axes and not self._examples_shapes:
            raise Error(
                "this AOTInductor package does not record which sizes of its free axes are safe; "
                "add an example of each size that callers will send, or declare inputs"
            )
        self._allowed_sizes = set(map(self._limited_sizes, self._examples_shapes)) or {()}
        for (tensor, axis), sizes in zip(self._limited_axes, zip(*self._allowed_sizes)):
            if len(set(sizes)) == 1:
                self._shapes[tensor][axis] = sizes[0]
        self._set_signature()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._runs_examples and not self._examples_shapes:
            self._read_first_example(dict(zip(self.signature.inputs, args)) | kwargs)
        return super().__call__(*args, **kwargs)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        leaves = self._call.leaves(inputs)
        shapes = _shapes_of(leaves)
        if self._runs_examples:
            self._examples_shapes.add(shapes)
        elif self._limited_sizes(shapes) not in self._allowed_sizes:
            raise InvalidInput(
                "an AOTInductor model takes only its examples' sizes on its free axes, "
                f"{' or '.join(str(list(sizes)) for sizes in sorted(self._allowed_sizes))}, got "
                f"{list(self._limited_sizes(shapes))}. Pack it with an example of this size, "
                "or declare inputs"
            )
        tensors = iter(self._tensors)
        for index, leaf in enumerate(leaves):
            if index not in self._constants:
                order = next(tensors).order
                dense = leaf.to(self.device).permute(order).contiguous()
                leaves[index] = dense.permute([order.index(axis) for axis in range(len(order))])
        return self._call.invoke(self._compiled, leaves)

    def _limited_sizes(self, shapes: Shapes) -> tuple[int, ...]:
        return tuple(shapes[tensor][axis] for tensor, axis in self._limited_axes)

    def _axes_to_limit(self, sizes_are_declared: bool) -> list[tuple[int, int]]:
        free = {
            (tensor, axis): size
            for tensor, shape in enumerate(self._shapes)
            for axis, size in enumerate(shape)
            if not isinstance(size, int)
        }
        derived = [self._tensors[t].formulas.get(a) for (t, a), s in free.items() if s is None]
        if sizes_are_declared and not derived:
            return []
        may_follow_batch = any(
            formula is None or BATCH in map(self._names.get, re.findall(r"s\d+", formula))
            for formula in derived
        )
        return [place for place, size in free.items() if size != BATCH or may_follow_batch]

    def _read_first_example(self, example: Mapping[str, Any]) -> None:
        if example.keys() != self.signature.inputs.keys():
            return  # the check that follows names what is missing
        leaves = self._call.leaves(example)
        shapes = _shapes_of(leaves)
        ranks = [len(shape) for shape in shapes]
        expected = [len(t.sizes) for t in self._tensors]
        if ranks != expected:
            raise InvalidInput(f"expected tensors of ranks {expected}, got {ranks}")
        self._constants = {i: leaf for i, leaf in enumerate(leaves) if not torch.is_tensor(leaf)}
        self._knows_constants = True
        self._describe(shapes)

    def _describe(self, example: Shapes | None) -> None:
        """Name the free axes. If the source does not show which are equal, use the example."""
        names = self._names
        sources = {
            axis_name(names, symbol, axis): (tensor.sizes[axis], example and example[i][axis])
            for i, tensor in enumerate(self._tensors)
            for axis, symbol in tensor.symbols.items()
        }
        self._shapes = [[] for _ in self._tensors]
        for i, tensor in enumerate(self._tensors):
            for axis, size in enumerate(tensor.sizes):
                if isinstance(size, int):
                    self._shapes[i].append(size)
                elif formula := tensor.symbols.get(axis) or tensor.formulas.get(axis):
                    self._shapes[i].append(names.get(formula))
                else:
                    seen = size, example and example[i][axis]
                    matches = [name for name, source in sources.items() if source == seen]
                    self._shapes[i].append(matches[0] if len(matches) == 1 else None)
        self._set_signature()

    def _set_signature(self) -> None:
        pairs = list(zip(self._tensors, self._shapes))
        specs = [Spec(tensor.dtype, tuple(shape)) for tensor, shape in pairs]
        for index, constant in self._constants.items():
            specs.insert(index, constant_spec(constant))
        ranges = {
            name: bounds
            for tensor, shape in pairs
            for axis, (name, bounds) in enumerate(zip(shape, tensor.sizes))
            if axis in tensor.symbols and isinstance(name, str) and isinstance(bounds, tuple)
        }
        self.signature = Signature(self._call.specs(specs), ranges=ranges)


def _shapes_of(leaves: list[Any]) -> Shapes:
    return tuple(tuple(leaf.shape) for leaf in leaves if torch.is_tensor(leaf))


def _device_for(path: Path, given: torch.device) -> torch.device:
    """Compiled code runs only on the kind of device that it was built for."""
    with zipfile.ZipFile(path) as package:
        names = (name for name in package.namelist() if name.endswith("metadata.json"))
        kinds = (json.loads(package.read(name)).get("AOTI_DEVICE_KEY") for name in names)
        built_for = next(filter(None, kinds), given.type)
    if built_for not in (given.type, "cpu"):
        raise Error(
            f"this AOTInductor package was compiled for {built_for}, and the worker's device is "
            f"{given}; serve it on such a device, or compile it again for {given.type}"
        )
    return given if built_for == given.type else torch.device("cpu")


def _read_inputs(path: Path) -> list[_CompiledInput]:
    """Parse each input's dtype, sizes and strides from the C++ source of the package's checks.

    Those optional checks refuse a batch of 1, so they cannot simply be switched on.
    """
    with zipfile.ZipFile(path) as package:
        sources = [name for name in package.namelist() if name.endswith("wrapper.cpp")]
        source = package.read(sources[0]).decode() if len(sources) == 1 else ""
    functions = re.findall(r"void check_input_\d+\((.*?)\n}", source, re.DOTALL)
    tensors = [_parse_check(function, source) for function in functions]
    if not tensors or None in tensors:
        raise Error(
            f"{path.name} does not record the inputs that it was built for, so it cannot be "
            "served safely; package one model with aoti_compile_and_package, in this torch version"
        )
    return [tensor for tensor in tensors if tensor]


def _parse_check(function: str, source: str) -> _CompiledInput | None:
    named = re.search(r"(\w+)_expected_dtype = aoti_torch_dtype_(\w+)\(", function)
    if named is None:
        return None

    def numbers(pattern: str) -> dict[int, int]:
        return {int(m["axis"]): int(m["n"]) for m in re.finditer(pattern, function)}

    fixed = numbers(r"\((?P<n>\d+)L* != \w+_size\[(?P<axis>\d+)\]")
    lows = numbers(r"_size\[(?P<axis>\d+)\] < (?P<n>\d+)")
    highs = numbers(r"_size\[(?P<axis>\d+)\] > (?P<n>\d+)")
    strides = numbers(r"\((?P<n>\d+)L* != \w+_stride\[(?P<axis>\d+)\]")
    read = re.findall(rf"int64_t (s\d+) = {named[1]}_size\[(\d+)\];", source)
    symbols = {int(axis): symbol for symbol, axis in read}
    stated = re.search(rf"assert_size_stride\({named[1]}, {{([^}}]*)}}", source)

    axes = range(max([*fixed, *lows, *highs, *strides, *symbols], default=-1) + 1)
    # A recorded minimum of 2 is an artefact of tracing: a size of 1 runs correctly.
    sizes: list[int | _SizeRange] = [
        fixed.get(axis, (lows[axis] if lows.get(axis, 0) > 2 else 1, highs.get(axis)))
        for axis in axes
    ]
    # A stride that is not recorded depends on a free size, so it is larger than those that are.
    order = sorted(axes, key=lambda axis: -strides.get(axis, math.inf))
    formulas = dict(enumerate(stated[1].split(", "))) if stated else {}
    if len(formulas) != len(sizes):
        formulas = {}
    return _CompiledInput(getattr(torch, named[2]), sizes, symbols, formulas, order)
