"""Declares nothing, and gives back what it gets."""

import tensorferry


class Untyped(tensorferry.TensorHandler):
    def load(self, model_dir):
        return None

    def forward(self, value):
        return value
