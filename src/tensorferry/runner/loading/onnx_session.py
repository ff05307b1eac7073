"""An ONNX Runtime session that takes and gives torch's tensors, in every dtype."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorferry.errors import Error

# ONNX Runtime exchanges NumPy arrays, and NumPy lacks these. Their numbers are from onnx.proto.
_BEYOND_NUMPY = {
    torch.bfloat16: 16,
    torch.float8_e4m3fn: 17,
    torch.float8_e4m3fnuz: 18,
    torch.float8_e5m2: 19,
    torch.float8_e5m2fnuz: 20,
}
_BY_NAME = {
    "float": torch.float32,
    "double": torch.float64,
    **{str(dtype).removeprefix("torch.").replace("_", ""): dtype for dtype in _BEYOND_NUMPY},
}


def dtype_of(onnx_type: str) -> torch.dtype | None:
    """None for text, and for what is no tensor."""
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    dtype = _BY_NAME.get(name) or getattr(torch, name, None)
    return dtype if isinstance(dtype, torch.dtype) else None


class Session:
    def __init__(self, graph: Path | bytes, options: Any, providers: list[Any]) -> None:
        import onnxruntime

        self._values = onnxruntime.OrtValue
        self._session = onnxruntime.InferenceSession(graph, options, providers)
        self.providers = self._session.get_providers()
        self.inputs = self._session.get_inputs()
        self.outputs = self._session.get_outputs()
        self._raw_outputs = {n.name for n in self.outputs if dtype_of(n.type) in _BEYOND_NUMPY}
        for node in self.inputs:
            is_raw = dtype_of(node.type) in _BEYOND_NUMPY
            if is_raw and not hasattr(self._values, "ortvalue_from_numpy_with_onnx_type"):
                raise Error(
                    f"the input {node.name!r} is a {node.type}, which needs ONNX Runtime 1.20 or "
                    f"later, got {onnxruntime.__version__}"
                )

    def run(self, names: Sequence[str], inputs: Mapping[str, Any]) -> list[Any]:
        """Text comes as lists."""
        feed = {name: self._fed(x) if torch.is_tensor(x) else x for name, x in inputs.items()}
        if self._raw_outputs.isdisjoint(names):
            return list(map(_from_array, self._session.run(names, feed)))
        for name, value in feed.items():
            if not isinstance(value, self._values):
                feed[name] = self._values.ortvalue_from_numpy(np.require(value, requirements="C"))
        return list(map(_from_value, self._session.run_with_ort_values(names, feed)))

    def _fed(self, tensor: torch.Tensor) -> Any:
        if tensor.dtype not in _BEYOND_NUMPY:
            return tensor.numpy(force=True)
        bits = tensor.detach().cpu().view(torch.uint16 if tensor.itemsize == 2 else torch.uint8)
        array = np.require(bits.numpy(), requirements="C")
        return self._values.ortvalue_from_numpy_with_onnx_type(array, _BEYOND_NUMPY[tensor.dtype])


def _from_array(result: Any) -> Any:
    if not isinstance(result, np.ndarray):
        return result
    return result.tolist() if result.dtype == object else torch.from_numpy(result)


def _from_value(result: Any) -> Any:
    """A copy, as the result's memory is the runtime's."""
    dtype = dtype_of(result.data_type())
    if dtype is None:
        return _from_array(result.numpy())
    tensor = torch.empty(result.shape(), dtype=dtype, device="cpu")
    if tensor.nbytes:
        ctypes.memmove(tensor.data_ptr(), result.data_ptr(), tensor.nbytes)
    return tensor
