"""A stock handler, which knows nothing of tensorferry. It finds an image's brightest column."""

import io

import numpy as np
import torch
from PIL import Image
from ts.torch_handler.base_handler import BaseHandler


class Classifier(BaseHandler):
    def initialize(self, context):
        self.model = lambda images: images.sum(1).argmax(1)

    def preprocess(self, data):
        self.rows = data
        images = [np.array(Image.open(io.BytesIO(row["data"]))) for row in data]
        return torch.from_numpy(np.stack(images))

    def handle(self, data, context):
        if "reply" in data[0]:
            return [data[0]["reply"]]
        if b"greet" in data[0].get("data", b""):
            return ["hello"]
        return super().handle(data, context)

    def postprocess(self, data):
        forms = {
            b"number": lambda column, _: column,
            b"json": lambda column, _: {"column": column},
            b"error": lambda *_: {"error": "too dark"},
            b"image": lambda _, image: image,
            b"nothing": lambda *_: b"",
        }
        return [
            forms[bytes(row.get("form", b"number"))](column, row["data"])
            for column, row in zip(super().postprocess(data), self.rows, strict=True)
        ]
