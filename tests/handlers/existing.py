"""A handler from before tensorferry, with nothing changed but its postprocess."""

import io

import numpy as np
import torch
from PIL import Image
from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import PredictionException

import tensorferry


class Existing(BaseHandler):
    def preprocess(self, data):
        if any(row.get("mode") == b"refuse" for row in data):
            raise PredictionException("no such mode", 400)
        images = [np.array(Image.open(io.BytesIO(row["data"]))) for row in data]
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255

    def postprocess(self, data):
        return [tensorferry.encode(row) for row in data]
