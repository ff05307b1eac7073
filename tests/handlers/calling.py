"""Calls other models. A request is (model, value), where the value is that model's request."""

from concurrent.futures import ThreadPoolExecutor

import tensorferry


class Calling(tensorferry.TensorHandler):
    inputs = {"model": tensorferry.Spec(str), "value": tensorferry.Spec(optional=True)}

    def initialize(self, context):
        super().initialize(context)
        if model := context.model_yaml_config.get("warm_up"):
            assert self.call_model(model, ("echo", 1)) == 1

    def load(self, model_dir):
        return None

    def forward(self, model, value=None):
        if isinstance(value, str) and value == "from a thread":
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.call_model, model, value).result()
        if isinstance(value, list):
            return (self.call_model(model, each) for each in value)
        return self.call_model(model, value)
