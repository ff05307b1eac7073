"""An ONNX model, run by ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import handle_torch_function, has_torch_function

from tensorferry.errors import Error
from tensorferry.runner.loading.graph import GraphModel, axis_name
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.signature import Signature, Size, Spec

_RENAMED_DTYPES = {"float": "float32", "double": "float64"}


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
        self._session = onnxruntime.InferenceSession(path, _options(), self._providers)
        # ONNX Runtime falls back to the CPU if CUDA does not load.
        self.uses_gpu = gpu in self._session.get_providers()

        names: dict[Any, str] = {}
        inputs = {node.name: _spec_of(node, names) for node in self._session.get_inputs()}
        outputs = {node.name: _spec_of(node, names) for node in self._session.get_outputs()}
        self.output_names = list(outputs)
        if len(outputs) == 1:
            outputs = {BARE_NAME: next(iter(outputs.values()))}
        self.signature = Signature(inputs, outputs)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        results = run_graph(self, inputs)
        return results[0] if len(results) == 1 else dict(zip(self.output_names, results))

    def feed_of(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: x.numpy(force=True) if torch.is_tensor(x) else x for name, x in inputs.items()
        }

    def plain_session(self, graph: bytes) -> Any:
        """A session for a modified copy of the graph, with no optimisations, so no node fuses."""
        import onnxruntime

        options = _options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        setting = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(setting, str(self.path.parent))
        return onnxruntime.InferenceSession(graph, options, self._providers)


def run_graph(model: OnnxModel, inputs: Mapping[str, Any]) -> list[Any]:
    """Run the graph as a function that `__torch_function__` sees, for the batching check."""
    tensors = [value for value in inputs.values() if torch.is_tensor(value)]
    if has_torch_function(tensors):
        return list(handle_torch_function(run_graph, tensors, model, inputs))
    return [_value_of(result) for result in model._session.run(None, model.feed_of(inputs))]


def _options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return options


def _value_of(result: Any) -> Any:
    if not isinstance(result, np.ndarray):
        return result
    return result.tolist() if result.dtype == object else torch.from_numpy(result)


def _spec_of(node: Any, names: dict[Any, str]) -> Spec:
    name = node.type.removeprefix("tensor(").removesuffix(")")
    dtype = getattr(torch, _RENAMED_DTYPES.get(name, name), None)
    if not isinstance(dtype, torch.dtype):
        return Spec()
    shape: list[Size] = []
    for axis, size in enumerate(node.shape):
        if isinstance(size, str) and size[:1] == "s" and size[1:].isdecimal():
            size = axis_name(names, size, axis)  # torch.onnx's own symbols
        shape.append(None if isinstance(size, str) and not size.isidentifier() else size)
    # The runtime reports an unknown rank as it does a scalar.
    return Spec(dtype, tuple(shape) or None)
