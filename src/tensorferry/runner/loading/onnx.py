"""An ONNX model, run by ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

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
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        providers: list[Any] = ["CPUExecutionProvider"]
        gpu = "CUDAExecutionProvider"
        if device.type == "cuda" and gpu in onnxruntime.get_available_providers():
            providers.insert(0, (gpu, {"device_id": device.index}))
        self._session = onnxruntime.InferenceSession(path, options, providers)

        names: dict[Any, str] = {}
        inputs = {node.name: _spec_of(node, names) for node in self._session.get_inputs()}
        outputs = {node.name: _spec_of(node, names) for node in self._session.get_outputs()}
        if len(outputs) == 1:
            outputs = {BARE_NAME: next(iter(outputs.values()))}
        self.signature = Signature(inputs, outputs)

    def run(self, inputs: Mapping[str, Any]) -> Any:
        feed = {
            name: value.numpy(force=True) if torch.is_tensor(value) else value
            for name, value in inputs.items()
        }
        results = [_value_of(result) for result in self._session.run(None, feed)]
        if len(results) == 1:
            return results[0]
        return dict(zip(self.signature.outputs, results))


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
