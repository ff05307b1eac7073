"""Models that need help to be called like a module."""

from typing import Any

import torch


class OnnxModel:
    """An ONNX Runtime session that takes tensors, and names its outputs if it has several."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs = [node.name for node in session.get_inputs()]
        self._outputs = [node.name for node in session.get_outputs()]

    def __call__(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        feed = dict(zip(self._inputs, args, strict=False)) | kwargs
        results = self._session.run(None, {name: t.numpy(force=True) for name, t in feed.items()})
        return results[0] if len(results) == 1 else dict(zip(self._outputs, results, strict=True))
