"""A Hugging Face object detector. Takes a batch of images, and returns the objects found in each.

tensorferry pack FOLDER_OR_NAME --name detector --handler handlers/detector_handler.py

facebook/detr-resnet-50 also needs timm, and the torchvision that was built for your torch.
"""

from typing import Any

import torch
from transformers import AutoImageProcessor

import tensorferry

MIN_SCORE = 0.8  # detections below this are dropped, unless the request has its own min_score


class Detector(tensorferry.TensorHandler):
    inputs = {
        "images": tensorferry.Spec(torch.uint8, ("batch", 3, "height", "width")),
        "min_score": tensorferry.Spec(float, optional=True),
    }

    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        init = self.model_yaml_config.get("tensorferry", {}).get("init") or {}
        self.processor = AutoImageProcessor.from_pretrained(
            model.name_or_path, trust_remote_code=init.get("trust_remote_code") is True
        )
        self.dtype = model.dtype  # a batch is faster if `prepare` does not touch the network
        return model

    def prepare(self, value: dict[str, Any]) -> Any:
        images = list(value["images"].numpy())
        pixels = self.processor(images, input_data_format="channels_first", return_tensors="pt")
        return pixels.to(self.dtype)

    def finish(self, output: Any, value: dict[str, Any]) -> Any:
        """For each image: scores, labels, their names, and boxes as (left, top, right, bottom)."""
        images = value["images"]
        # In half precision, a box could be off by several pixels.
        output.logits = output.logits.float()
        output.pred_boxes = output.pred_boxes.float()
        found = self.processor.post_process_object_detection(
            output,
            threshold=value.get("min_score", MIN_SCORE),
            target_sizes=[images.shape[2:]] * len(images),
        )
        names = self.model.config.id2label
        return [{**each, "names": [names[n] for n in each["labels"].tolist()]} for each in found]

    def examples(self) -> list[dict[str, torch.Tensor]]:
        return [{"images": torch.zeros(1, 3, 480, 640, dtype=torch.uint8)}]
