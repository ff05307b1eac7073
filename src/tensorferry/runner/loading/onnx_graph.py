"""Reads an ONNX file's nodes without the onnx package. Field numbers are from onnx.proto."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorferry.interop.bounds import Budget
from tensorferry.interop.protobuf import Piece, ProtoFields, field_spans, sized_field

_GRAPH = 7
_NODE, _INITIALIZER, _OUTPUT = 1, 5, 12
_FLOAT, _BOOL = 1, 9


class Node(NamedTuple):
    kind: str
    name: str
    inputs: list[str]  # without omitted optional inputs
    outputs: list[str]
    integers: dict[str, int]  # its integer attributes
    has_subgraph: bool
    stack: str  # the Python code that it came from, if the exporter kept that


def nodes_of(model: bytes) -> list[Node]:
    """The graph's nodes, in topological order."""
    return [_node(fields) for fields in _in_graph(model, _NODE)]


def scalar_flags(model: bytes) -> dict[str, bool]:
    """For each scalar boolean or float constant, whether it is non-zero."""
    tensors = {tensor.text(8): tensor for tensor in _in_graph(model, _INITIALIZER)}
    for node in _in_graph(model, _NODE):
        if node.text(4) == "Constant":
            tensors[node.text(2)] = node.message(5).message(5)
    return {
        name: any(tensor.blob(9)) or any(tensor.blob(4)) or bool(tensor.varints(5).any())
        for name, tensor in tensors.items()
        if tensor.integer(2) in (_FLOAT, _BOOL) and 1 not in tensor
    }


def with_outputs(
    model: bytes, values: Sequence[str], shapes_of: Sequence[str]
) -> tuple[bytes, list[str]]:
    """A model that also gives these values and shapes, and the names of the shapes."""
    shapes = [f"{name}/tensorferry-shape" for name in shapes_of]
    added: list[Piece] = []
    for name, shape in zip(shapes_of, shapes):
        added += sized_field(_NODE, *_text(1, name), *_text(2, shape), *_text(4, "Shape"))
    for name in (*values, *shapes):
        added += sized_field(_OUTPUT, *_text(1, name))
    # Protobuf merges a second graph into the first.
    return b"".join([model, *sized_field(_GRAPH, *added)]), shapes


def _in_graph(model: bytes, field: int) -> Iterator[ProtoFields]:
    graph = ProtoFields(memoryview(model), Budget()).blob(_GRAPH)
    for number, _, start, end in field_spans(graph):
        if number == field:
            yield ProtoFields(graph[start:end], Budget())


def _node(fields: ProtoFields) -> Node:
    attributes = fields.messages(5)
    notes = {entry.text(1): entry.text(2) for entry in fields.messages(9)}
    return Node(
        kind=fields.text(4),
        name=fields.text(3),
        inputs=list(filter(None, fields.texts(1))),
        outputs=list(filter(None, fields.texts(2))),
        integers={attribute.text(1): attribute.integer(3) for attribute in attributes},
        has_subgraph=any(6 in attribute for attribute in attributes),
        stack=notes.get("pkg.torch.onnx.stack_trace") or fields.text(6),
    )


def _text(number: int, text: str) -> list[Piece]:
    return sized_field(number, text.encode())
