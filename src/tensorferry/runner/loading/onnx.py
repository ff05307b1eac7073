"""An ONNX model: run by ONNX Runtime, and read node by node for the checks at start-up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import handle_torch_function, has_torch_function

from tensorferry.errors import Error
from tensorferry.interop.bounds import Budget
from tensorferry.interop.protobuf import Piece, ProtoFields, field_spans, sized_field
from tensorferry.runner.loading.graph import GraphModel, axis_name
from tensorferry.runner.loading.onnx_session import Session, dtype_of
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.signature import Signature, Size, Spec

# The graph is read without the onnx package. Its field numbers and types are from onnx.proto.
_GRAPH = 7
_NODE = 1
_INITIALIZER = 5
_OUTPUT = 12
_FLOAT = 1
_BOOL = 9


class OnnxModel(GraphModel):
    """Gives its only output as a bare tensor, and several as a dict."""

    def __init__(self, path: Path, device: torch.device) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise Error("an ONNX model needs ONNX Runtime: pip install onnxruntime") from None
        self.path = path
        self._providers: list[Any] = ["CPUExecutionProvider"]
        gpu = "CUDAExecutionProvider"
        if device.type == "cuda" and gpu in onnxruntime.get_available_providers():
            # TF32 is on by default, and cannot be turned off just for the batching trials.
            self._providers.insert(0, (gpu, {"device_id": device.index, "use_tf32": 0}))
        self._session = Session(path, _options(), self._providers)
        # ONNX Runtime falls back to the CPU if CUDA does not load.
        self.uses_gpu = gpu in self._session.providers

        names: dict[Any, str] = {}
        inputs = {node.name: _spec_of(node, names) for node in self._session.inputs}
        outputs = {node.name: _spec_of(node, names) for node in self._session.outputs}
        self.output_names = list(outputs)
        if len(outputs) == 1:
            outputs = {BARE_NAME: next(iter(outputs.values()))}
        self.signature = Signature(inputs, outputs)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        results = run_graph(self, inputs)
        return results[0] if len(results) == 1 else dict(zip(self.output_names, results))

    def plain_session(self, graph: bytes) -> Session:
        """A session for a modified copy of the graph, with no optimisations, so no node fuses."""
        import onnxruntime

        options = _options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        setting = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(setting, str(self.path.parent))
        return Session(graph, options, self._providers)


def run_graph(model: OnnxModel, inputs: Mapping[str, Any]) -> list[Any]:
    """Run the graph as a function that `__torch_function__` sees, for the batching check."""
    tensors = [value for value in inputs.values() if torch.is_tensor(value)]
    if has_torch_function(tensors):
        return list(handle_torch_function(run_graph, tensors, model, inputs))
    return model._session.run(model.output_names, inputs)


def _options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return options


def _spec_of(node: Any, names: dict[Any, str]) -> Spec:
    if (dtype := dtype_of(node.type)) is None:
        return Spec()
    shape: list[Size] = []
    for axis, size in enumerate(node.shape):
        if isinstance(size, str) and size[:1] == "s" and size[1:].isdecimal():
            size = axis_name(names, size, axis)  # torch.onnx's own symbols
        shape.append(None if isinstance(size, str) and not size.isidentifier() else size)
    # The runtime reports an unknown rank as it does a scalar.
    return Spec(dtype, tuple(shape) or None)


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
