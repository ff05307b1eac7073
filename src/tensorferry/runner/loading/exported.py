"""A `torch.export` program."""

import ast
import logging.handlers
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export.graph_signature import InputKind

from tensorferry.errors import InvalidInput
from tensorferry.runner.loading import autocast, relocating, versions
from tensorferry.runner.loading.graph import FrozenCall, GraphModel, axis_name
from tensorferry.torch_internals import export_guards, is_dtype_assertion
from tensorferry.wire.signature import Signature, Size, Spec, constant_spec, spec_of

_UNBOUNDED = 2**62  # torch 2.4 writes no limit as about 2**63
_FAILED_GUARD = "Guard failed: "
_TRACING_ARTEFACT = re.compile(r"(!= 1|>= [12])$")  # guards that a size is not 0 or 1


def load_exported(path: Path, device: torch.device) -> "ExportedModel":
    # Pass a file, because torch requires a path to end in .pt2.
    with path.open("rb") as file, relocating.loading_onto(device) as saved_on:
        program = _read(file)
    relocating.finish_moving(program, device)
    autocast.move_blocks(program.graph_module, saved_on, device)
    return ExportedModel(program)


def _read(file: BinaryIO) -> Any:
    """Load a program. On failure torch logs the cause and raises a vague error; raise the cause."""
    log = logging.getLogger("torch.export")
    held = logging.handlers.BufferingHandler(100)
    log.addHandler(held)
    try:
        return torch.export.load(file)
    except RuntimeError as vague:
        logged = (record.exc_info[1] for record in held.buffer if record.exc_info)
        raise next(filter(None, logged), vague) from None
    finally:
        log.removeHandler(held)


class ExportedModel(GraphModel):
    """`guards` are the conditions on input sizes under which the traced graph is valid."""

    def __init__(self, program: Any) -> None:
        example = program.example_inputs
        if versions.KEEPS_GUARDS and not example:
            # Without an example torch checks no guards. Only the example's structure matters.
            structure = program.call_spec.in_spec
            program.example_inputs = structure.unflatten([0] * structure.num_leaves)
        self.module: Any = program.module()

        names: dict[Any, str] = {}
        placeholders = program.graph.find_nodes(op="placeholder")
        nodes = [
            node
            for node, role in zip(placeholders, program.graph_signature.input_specs)
            if role.kind is InputKind.USER_INPUT
        ]
        self._call = FrozenCall(program.call_spec.in_spec, _parameter_names(program, nodes))
        leaves = [_spec_of(node.meta.get("val"), names) for node in nodes]
        if versions.KEEPS_GUARDS:
            written, self._check_guards = export_guards(program, self.module)
        else:
            self._check_guards = multiples = _DivisibilityGuards(nodes)
            written = list(multiples.guards)
        guards = dict.fromkeys(map(_readable, written))
        self.guards = sorted((g for g in guards if not _TRACING_ARTEFACT.search(g)), key=len)
        ranges = {}
        for symbol, bounds in program.range_constraints.items():
            # Export records a minimum of 2 for sizes that work from 0 or 1.
            low = int(bounds.lower) if bounds.lower > 2 else 0
            high = int(bounds.upper) if bounds.upper < _UNBOUNDED else None
            if str(symbol) in names and (low or high):
                ranges[names[str(symbol)]] = low, high
        self.signature = Signature(self._call.specs(leaves), ranges=ranges)
        if example:
            args, kwargs = example
            self.examples = [dict(zip(self.signature.inputs, args)) | kwargs]

    def allow_other_dtypes(self) -> None:
        """Remove the checks that each tensor has the dtype that it had when it was traced."""
        for module in relocating.graphs_in(self.module):
            for node in list(filter(is_dtype_assertion, module.graph.nodes)):
                module.graph.erase_node(node)
            module.recompile()

    def run(self, inputs: Mapping[str, Any]) -> Any:
        leaves = self._call.leaves(inputs)
        try:
            return self._call.invoke(self.module, leaves)
        except Exception:
            # Check the guards again, as torch.compile rewords their error.
            self._raise_if_a_guard_fails(leaves)
            raise

    def _raise_if_a_guard_fails(self, leaves: list[Any]) -> None:
        try:
            if self._check_guards:
                self._check_guards(*leaves)
        except AssertionError as failure:
            guard = _readable(str(failure).removeprefix(_FAILED_GUARD))
            got = ", ".join(str(spec_of(leaf)) for leaf in leaves if torch.is_tensor(leaf))
            raise InvalidInput(
                f"the exported model takes only sizes for which {guard}, got {got}. Pad or "
                "resize the input, or pack the model's class and weights, which needs no tracing"
            ) from None


def _parameter_names(program: Any, inputs: list[Any]) -> list[str]:
    entry = program.module_call_graph[0].signature
    if names := getattr(entry, "forward_arg_names", None):
        return list(names)
    # Torch 2.4 saves none, but names a node after its parameter unless that is a container.
    args, _ = program.call_spec.in_spec.unflatten(inputs)
    return [arg.name for arg in args if isinstance(arg, torch.fx.Node)]


class _DivisibilityGuards:
    """Guards for sizes such as 4 * n, as an older torch checks them but does not list them."""

    def __init__(self, inputs: list[Any]) -> None:
        self.guards: dict[str, tuple[int, int, int, int]] = {}
        for leaf, node in enumerate(inputs):
            for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                if isinstance(size, torch.SymInt):
                    offset, term = size.node.expr.as_coeff_Add()
                    if (step := int(term.as_coeff_Mul()[0])) > 1:
                        rest = int(offset) % step
                        guard = f"{node.name}.shape[{axis}] % {step} == {rest}"
                        self.guards[guard] = leaf, axis, step, rest

    def __call__(self, *leaves: Any) -> None:
        for guard, (leaf, axis, step, rest) in self.guards.items():
            if leaves[leaf].shape[axis] % step != rest:
                raise AssertionError(guard)


def _readable(guard: str) -> str:
    text = re.sub(r"\bL\['(\w+)'\]", r"\1", guard).replace(".size()[", ".shape[")
    try:
        return ast.unparse(ast.parse(text))  # without its many brackets
    except SyntaxError:
        return text


def _spec_of(traced: Any, names: dict[Any, str]) -> Spec:
    if isinstance(traced, (int, float, str, type(None))):
        return constant_spec(traced)
    if not isinstance(traced, torch.Tensor):
        return Spec()
    shape: list[Size] = []
    sizes: Any = traced.shape
    for axis, size in enumerate(sizes):
        if isinstance(size, int) or size.node.expr.is_Integer:
            shape.append(int(size))
        else:  # the program itself checks a size that is derived, such as 2 * s0
            shape.append(axis_name(names, str(size), axis) if size.node.expr.is_Symbol else None)
    return Spec(traced.dtype, tuple(shape))
