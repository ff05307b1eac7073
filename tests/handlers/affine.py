"""A model with a signature, for callers whose formats have other dtypes than it has."""

import torch

import tensorferry


class Affine(tensorferry.TensorHandler):
    inputs = {
        "x": tensorferry.Spec(torch.float32, ("batch", 2)),
        "shift": tensorferry.Spec(int, optional=True),
    }

    def load(self, model_dir):
        pass

    def forward(self, x, shift=0):
        return 2 * x + shift
