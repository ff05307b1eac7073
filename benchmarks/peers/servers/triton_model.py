"""Triton's Python backend. One int32 asks for that many floats; anything else is echoed."""

import functools
from typing import Any

import numpy as np
import triton_python_backend_utils as triton


@functools.cache
def ramp(count: int) -> Any:
    return np.arange(count, dtype=np.float32)


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            x = triton.get_input_tensor_by_name(request, "x").as_numpy()
            y = ramp(int(x[0])) if x.dtype == np.int32 else x
            responses.append(triton.InferenceResponse([triton.Tensor("y", y)]))
        return responses
