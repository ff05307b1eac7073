"""A Hugging Face image classifier. Takes a JPEG or PNG file's bytes, and returns the best labels.

tensorferry pack microsoft/resnet-50 --name resnet --handler handlers/jpeg_handler.py
"""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers import AutoImageProcessor

import tensorferry

MAX_LABELS = 5


def as_seen(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it: 8-bit RGB, upright, and white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    # 16-bit grey, which convert() would clip at 255 instead of scaling.
    if image.mode.startswith("I"):
        levels = np.asarray(image)
        opaque = levels != image.info.get("transparency", -1)
        image = Image.fromarray(np.where(opaque, levels >> 8, 255).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def scores_from(logits: torch.Tensor, problem_type: str | None) -> torch.Tensor:
    if problem_type == "regression":
        return logits
    if problem_type == "multi_label_classification" or len(logits) == 1:
        return logits.sigmoid()
    return logits.softmax(0)


class Classifier(tensorferry.TensorHandler):
    inputs = {"image": tensorferry.Spec(bytes)}

    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        init = self.model_yaml_config.get("tensorferry", {}).get("init") or {}
        self.processor = AutoImageProcessor.from_pretrained(
            model.name_or_path, trust_remote_code=init.get("trust_remote_code") is True
        )
        self.dtype = model.dtype  # a batch is faster if `prepare` does not touch the network
        return model

    def prepare(self, value: bytes) -> Any:
        try:
            image = as_seen(Image.open(io.BytesIO(value), formats=["JPEG", "PNG"]))
        except UnidentifiedImageError:
            raise tensorferry.InvalidInput("expected a JPEG or a PNG, got another format") from None
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise tensorferry.InvalidInput(f"expected a whole JPEG or PNG: {error}") from None
        return self.processor(image, return_tensors="pt").to(self.dtype)

    def finish(self, output: Any, value: bytes) -> dict[str, list[str] | torch.Tensor]:
        scores = scores_from(output.logits[0].float(), self.model.config.problem_type)
        scores, classes = scores.topk(min(MAX_LABELS, len(scores)))
        labels = [self.model.config.id2label[number] for number in classes.tolist()]
        return {"labels": labels, "scores": scores}

    def examples(self) -> list[bytes]:
        jpeg = io.BytesIO()
        Image.linear_gradient("L").save(jpeg, "JPEG")
        return [jpeg.getvalue()]
