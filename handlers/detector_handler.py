"""A Hugging Face object detector: a dict for each image, with as many boxes as it has objects.

tensorferry pack FOLDER_OR_NAME --name detector --handler handlers/detector_handler.py

facebook/detr-resnet-50 also needs timm, and the torchvision that was built for your torch.
"""

from typing import Any

import torch
from transformers import AutoImageProcessor

import tensorferry

MIN_SCORE = 0.8


class Detector(tensorferry.TensorHandler):
    inputs = {"images": tensorferry.Spec(torch.uint8, ("batch", 3, "height", "width"))}

    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        self.processor = AutoImageProcessor.from_pretrained(model.name_or_path)
        return model

    def prepare(self, value: torch.Tensor) -> Any:
        images = list(value.numpy())
        return self.processor(images, input_data_format="channels_first", return_tensors="pt")

    def finish(self, output: Any, value: torch.Tensor) -> Any:
        """Scores, labels, and boxes as left, top, right and bottom in the request's pixels."""
        sizes = [value.shape[2:]] * len(value)
        return self.processor.post_process_object_detection(output, MIN_SCORE, sizes)

    def examples(self) -> list[torch.Tensor]:
        return [torch.zeros(1, 3, 480, 640, dtype=torch.uint8)]
