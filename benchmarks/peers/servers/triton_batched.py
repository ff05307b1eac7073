"""Triton's Python backend, on the requests that its dynamic batcher has collected."""

from typing import Any

import triton_python_backend_utils as triton

from benchmarks.peers.servers.batches import Model


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = Model()

    def execute(self, requests: list[Any]) -> list[Any]:
        rows = [triton.get_input_tensor_by_name(each, "x").as_numpy()[0] for each in requests]
        outputs = (triton.Tensor("y", y[None]) for y in self._model.on_rows(rows))
        return [triton.InferenceResponse([output]) for output in outputs]
