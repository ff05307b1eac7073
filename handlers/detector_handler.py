"""A Hugging Face object detector. Takes a batch of images, and returns the objects found in each.

tensorferry pack FOLDER_OR_NAME --name detector --handler handlers/detector_handler.py

facebook/detr-resnet-50 also needs timm, and the torchvision that was built for your torch.
"""

from typing import Any

import torch
from transformers import AutoImageProcessor

import tensorferry

MIN_SCORE = 0.8  # detections below this confidence are dropped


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
        """For each image: scores, labels, and boxes as (left, top, right, bottom) in its pixels."""
        sizes = [value.shape[2:]] * len(value)
        return self.processor.post_process_object_detection(output, MIN_SCORE, sizes)

    def examples(self) -> list[torch.Tensor]:
        return [torch.zeros(1, 3, 480, 640, dtype=torch.uint8)]
