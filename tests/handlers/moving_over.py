"""A handler from before tensorferry, whose callers move to tensors one by one."""

import torch
from ts.torch_handler.base_handler import BaseHandler

import tensorferry


class MovingOver(BaseHandler):
    def initialize(self, context):
        self.model, self.device = torch.nn.Identity(), "cpu"

    def preprocess(self, data):
        texts = [row.get("data") or row.get("body") for row in data]
        return torch.tensor([[float(word) for word in text.split()] for text in texts])

    def postprocess(self, data):
        asks = self.context.get_request_header
        return [
            tensorferry.encode(row) if asks(index, "tensorferry") else row.tolist()
            for index, row in enumerate(data)
        ]
