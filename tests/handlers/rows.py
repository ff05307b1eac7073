"""Doubles each row, and refuses NaN."""

import torch

import tensorferry


class Rows(tensorferry.TensorHandler):
    inputs = {"x": tensorferry.Spec(torch.float32, ("batch", 2))}

    def load(self, model_dir):
        return lambda x: x * 2

    def prepare(self, value):
        if value.isnan().any():
            raise tensorferry.InvalidInput("expected no NaN")
        return value

    def examples(self):
        yield torch.ones(1, 2)
