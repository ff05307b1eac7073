"""DINOv2. Takes one uint8 image of shape [height, width, 3], of any size, and returns its features.

Archive it with the model's Hugging Face folder as --extra-files; `make dinov2` shows how.
"""

from typing import Any

import torch
from transformers import AutoModel, BitImageProcessorPil

import tensorferry


class Dinov2(tensorferry.TensorHandler):
    def load(self, model_dir: str) -> Any:
        self.processor = BitImageProcessorPil.from_pretrained(model_dir)
        return AutoModel.from_pretrained(model_dir).to(self.device).eval()

    def prepare(self, value: Any) -> dict[str, torch.Tensor]:
        is_pixels = isinstance(value, torch.Tensor) and value.dtype == torch.uint8
        if not (is_pixels and value.ndim == 3 and value.shape[2] == 3):
            raise tensorferry.InvalidInput("expected a uint8 image of shape [height, width, 3]")
        pixels = self.processor(value.numpy(), input_data_format="channels_last")["pixel_values"]
        return {"pixel_values": torch.as_tensor(pixels[0])[None]}

    def examples(self) -> list[torch.Tensor]:
        return [torch.zeros(480, 640, 3, dtype=torch.uint8)]
