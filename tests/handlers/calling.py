"""Calls other models. A request is (model, value), where the value is that model's request."""

from concurrent.futures import ThreadPoolExecutor

import tensorferry


class Calling(tensorferry.TensorHandler):
    inputs = {"model": tensorferry.Spec(str), "value": tensorferry.Spec(optional=True)}

    def load(self, model_dir):
        return None

    def forward(self, model, value=None):
        if isinstance(value, str) and value == "from a thread":
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.call_model, model, value).result()
        if isinstance(value, list):
            return (self.call_model(model, each) for each in value)
        return self.call_model(model, value)
