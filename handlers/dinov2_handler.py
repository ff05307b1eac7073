"""DINOv2, or another image encoder. Takes a uint8 image, [height, width, 3]; returns its features.

tensorferry pack facebook/dinov2-small --name dinov2 --handler handlers/dinov2_handler.py

For torch-model-archiver, give the model's folder as --extra-files; `make dinov2` shows how.
"""

from typing import Any

import torch
from transformers import AutoImageProcessor

import tensorferry


class Dinov2(tensorferry.TensorHandler):
    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        init = self.model_yaml_config.get("tensorferry", {}).get("init") or {}
        self.processor = AutoImageProcessor.from_pretrained(
            model.name_or_path, trust_remote_code=init.get("trust_remote_code") is True
        )
        self.dtype = model.dtype  # a batch is faster if `prepare` does not touch the network
        return model.base_model  # without any classification head

    def prepare(self, value: Any) -> dict[str, torch.Tensor]:
        is_pixels = isinstance(value, torch.Tensor) and value.dtype == torch.uint8
        if not (is_pixels and value.ndim == 3 and value.shape[2] == 3):
            raise tensorferry.InvalidInput("expected a uint8 image of shape [height, width, 3]")
        options = {"input_data_format": "channels_last", "return_tensors": "pt"}
        return dict(self.processor(value.numpy(), **options).to(self.dtype))

    def examples(self) -> list[torch.Tensor]:
        return [torch.zeros(480, 640, 3, dtype=torch.uint8)]
