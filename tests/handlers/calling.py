"""Calls other models. A request is (model, value), where the value is that model's request."""

import tensorferry


class Calling(tensorferry.TensorHandler):
    inputs = {"model": tensorferry.Spec(str), "value": tensorferry.Spec(optional=True)}

    def load(self, model_dir):
        return None

    def forward(self, model, value=None):
        if isinstance(value, list):
            return (self.call_model(model, each) for each in value)
        return self.call_model(model, value)
