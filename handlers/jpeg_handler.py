"""A Hugging Face image classifier that takes a JPEG's bytes and gives its five best labels.

tensorferry pack microsoft/resnet-50 --name resnet --handler handlers/jpeg_handler.py
"""

import io
from typing import Any

import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers import AutoImageProcessor

import tensorferry


class Classifier(tensorferry.TensorHandler):
    inputs = {"image": tensorferry.Spec(bytes)}

    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        self.processor = AutoImageProcessor.from_pretrained(model.name_or_path)
        return model

    def prepare(self, value: bytes) -> Any:
        try:
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(value), formats=["JPEG", "PNG"]))
            return self.processor(image.convert("RGB"), return_tensors="pt")
        except UnidentifiedImageError:
            raise tensorferry.InvalidInput("expected a JPEG or a PNG, got other bytes") from None
        except (OSError, Image.DecompressionBombError) as error:
            raise tensorferry.InvalidInput(f"expected a whole JPEG or PNG: {error}") from None

    def finish(self, output: Any, value: bytes) -> dict[str, list[str] | torch.Tensor]:
        scores, classes = output.logits[0].softmax(-1).topk(5)
        labels = [self.model.config.id2label[number] for number in classes.tolist()]
        return {"labels": labels, "scores": scores}

    def examples(self) -> list[bytes]:
        jpeg = io.BytesIO()
        Image.linear_gradient("L").save(jpeg, "JPEG")
        return [jpeg.getvalue()]
