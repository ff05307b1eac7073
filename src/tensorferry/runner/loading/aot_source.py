"""What an AOTInductor package was built for, read from its C++ source.

Its optional checks refuse a batch of 1, so they cannot be switched on. But their source is in the
package, and tells each input's dtype, sizes and strides.
"""

from __future__ import annotations

import math
import re
import zipfile
from pathlib import Path
from typing import NamedTuple, Optional

import torch

from tensorferry.errors import Error

Bounds = tuple[int, Optional[int]]


class BuiltFor(NamedTuple):
    """One input tensor, as the compiler recorded it."""

    dtype: torch.dtype
    sizes: list[int | Bounds]
    symbols: dict[int, str]  # the free axes from which the code reads a size
    formulas: dict[int, str]  # each axis's size, such as 4L*s69, where the code states them
    order: list[int]  # of the axes in memory, outermost first


def read_inputs(path: Path) -> list[BuiltFor]:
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


def _parse_check(function: str, source: str) -> BuiltFor | None:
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
    sizes: list[int | Bounds] = [
        fixed.get(axis, (lows[axis] if lows.get(axis, 0) > 2 else 1, highs.get(axis)))
        for axis in axes
    ]
    # A stride that is not recorded depends on a free size, so it is larger than those that are.
    order = sorted(axes, key=lambda axis: -strides.get(axis, math.inf))
    formulas = dict(enumerate(stated[1].split(", "))) if stated else {}
    if len(formulas) != len(sizes):
        formulas = {}
    return BuiltFor(getattr(torch, named[2]), sizes, symbols, formulas, order)
