"""Overrides one of TorchServe's entry points, as a handler that checks a header would."""

import tensorferry


class Wrapping(tensorferry.TensorHandler):
    def load(self, model_dir):
        return lambda action, value: value

    def preprocess(self, data):
        return super().preprocess(data)
