"""The ways that people answer without tensorferry, each written as well as it can be.

The request's `format` field picks one. With an `image` field of bare float32 bytes the reply is
the model's output; without, it is a fixed tensor, so that only the transport is timed.
"""

from typing import Any

import torch
from ts.torch_handler.base_handler import BaseHandler


class OldWays(BaseHandler):  # type: ignore[misc]
    def initialize(self, context: Any) -> None:
        if "serializedFile" in context.manifest["model"]:
            super().initialize(context)
        self.heatmaps = torch.rand(1, 17, 80, 64, generator=torch.Generator().manual_seed(0))

    def handle(self, data: list[dict[str, bytearray]], context: Any) -> list[object]:
        return [self.answer(request) for request in data]

    def answer(self, request: dict[str, bytearray]) -> object:
        heatmaps = self.heatmaps
        if "image" in request:
            image = torch.frombuffer(request["image"], dtype=torch.float32).view(-1, 3, 320, 256)
            with torch.inference_mode():
                heatmaps = self.model(image)
        form = bytes(request.get("format", b""))
        if form == b"bytes":
            return heatmaps.numpy().tobytes()
        if form == b"list":
            return heatmaps.tolist()  # TorchServe writes it out as JSON
        if form == b"tensor":
            return heatmaps  # TorchServe passes it to torch.save
        return "ready"
