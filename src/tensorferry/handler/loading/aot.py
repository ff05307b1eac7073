"""An AOTInductor package.

Compiled code checks nothing: a wrong dtype, size or stride gives wrong numbers or reads out of
bounds. Its optional checks refuse a batch of 1, but their C++ source is in the package, and tells
each input's dtype, sizes and strides. It does not tell which free axes are equal, nor the values
of inputs that are not tensors; where that matters, the first example does.
"""

import math
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from tensorferry.errors import Error, InvalidInput, quoted
from tensorferry.handler.loading.graph import FrozenCall, GraphModel, axis_name
from tensorferry.wire.signature import Signature, Size, Spec

Bounds = tuple[int, int | None]


class _BuiltFor(NamedTuple):
    """One input tensor, as the compiler recorded it."""

    dtype: torch.dtype
    sizes: list[int | Bounds]
    symbols: dict[int, str]  # the free axes from which the code reads a size
    order: list[int]  # of the axes in memory, outermost first


class AotModel(GraphModel):
    def __init__(self, path: Path, device: torch.device) -> None:
        self._tensors = _read_checks(path)
        index = -1 if device.index is None else device.index
        with path.open("rb") as file:
            self._compiled: Any = torch._inductor.aoti_load_package(file, device_index=index)
        built_on = self._compiled.get_metadata().get("AOTI_DEVICE_KEY", device.type)
        self._device = device if built_on == device.type else torch.device(built_on)
        structure = pytree.treespec_loads(self._compiled.loader.get_call_spec()[0])
        self._call = FrozenCall(structure, ())
        self._constants: dict[int, Any] = {}
        self.signature = Signature(self._call.specs([Spec()] * structure.num_leaves))
        self._settled = structure.num_leaves == len(self._tensors) and self._describe(None)
        self._learning = True

    def stop_learning(self) -> None:
        """From here on, calls come from strangers."""
        self._learning = False
        if not self._settled:
            raise Error(
                "this AOTInductor package does not tell all that it was built for; "
                "add an example with the non-tensor values that it was compiled with"
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._learning and not self._settled:
            self._learn(dict(zip(self.signature.inputs, args, strict=False)) | kwargs)
        return super().__call__(*args, **kwargs)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        leaves = self._call.leaves(inputs)
        tensors = iter(self._tensors)
        for index, leaf in enumerate(leaves):
            if index not in self._constants:
                order = next(tensors).order
                dense = leaf.to(self._device).permute(order).contiguous()
                leaves[index] = dense.permute([order.index(axis) for axis in range(len(order))])
            elif torch.is_tensor(leaf) or leaf != self._constants[index]:
                raise InvalidInput(
                    f"the model was compiled with the value {self._constants[index]!r}, "
                    f"and cannot take {quoted(leaf)} in its place"
                )
        return self._call.invoke(self._compiled, leaves)

    def _learn(self, example: Mapping[str, Any]) -> None:
        if example.keys() != self.signature.inputs.keys():
            return  # the check that follows names what is missing
        leaves = self._call.leaves(example)
        self._constants = {i: leaf for i, leaf in enumerate(leaves) if not torch.is_tensor(leaf)}
        shapes = [tuple(leaf.shape) for leaf in leaves if torch.is_tensor(leaf)]
        ranks, expected = [len(shape) for shape in shapes], [len(t.sizes) for t in self._tensors]
        if ranks != expected:
            raise InvalidInput(f"expected tensors of ranks {expected}, got {ranks}")
        self._settled = self._describe(shapes)

    def _describe(self, example: list[tuple[int, ...]] | None) -> bool:
        """Set the signature. False if that takes an example."""
        names: dict[Any, str] = {}
        sources = {
            axis_name(names, symbol, axis): (tensor.sizes[axis], example and example[i][axis])
            for i, tensor in enumerate(self._tensors)
            for axis, symbol in tensor.symbols.items()
        }
        shapes: list[list[Size]] = []
        for i, tensor in enumerate(self._tensors):
            shapes.append([])
            for axis, size in enumerate(tensor.sizes):
                if isinstance(size, int):
                    shapes[i].append(size)
                elif axis in tensor.symbols:
                    shapes[i].append(names[tensor.symbols[axis]])
                else:
                    seen = size, example and example[i][axis]
                    twins = [name for name, source in sources.items() if source == seen]
                    shapes[i].append(twins[0] if len(twins) == 1 else None)

        if any(None in shape for shape in shapes):
            if example is None:
                return False
            # Some size follows from others in an unknown way: only the example's are safe.
            shapes = [
                [
                    built if isinstance(built, int) else size
                    for built, size in zip(s, e, strict=True)
                ]
                for s, e in zip(shapes, example, strict=True)
            ]
            sources = {}
        specs = [Spec(t.dtype, tuple(s)) for t, s in zip(self._tensors, shapes, strict=True)]
        for index, constant in self._constants.items():
            specs.insert(index, Spec.of(constant))
        ranges = {
            name: bounds for name, (bounds, _) in sources.items() if isinstance(bounds, tuple)
        }
        self.signature = Signature(self._call.specs(specs), ranges=ranges)
        return True


def _read_checks(path: Path) -> list[_BuiltFor]:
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


def _parse_check(function: str, source: str) -> _BuiltFor | None:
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

    axes = range(max([*fixed, *lows, *highs, *strides, *symbols], default=-1) + 1)
    # A recorded minimum of 2 is an artefact of tracing: a size of 1 runs correctly.
    sizes: list[int | Bounds] = [
        fixed.get(axis, (lows[axis] if lows.get(axis, 0) > 2 else 1, highs.get(axis)))
        for axis in axes
    ]
    # A stride that is not recorded depends on a free size, so it is larger than those that are.
    order = sorted(axes, key=lambda axis: -strides.get(axis, math.inf))
    return _BuiltFor(getattr(torch, named[2]), sizes, symbols, order)
