import torch

import tensorferry


class Pair(tensorferry.TensorHandler):
    inputs = {"x": tensorferry.Spec(torch.float32, ("batch", 3))}

    def load(self, model_dir):
        self.mapping = {"0": "a", "1": "b", "2": "c"}

    def forward(self, x):
        return {"twice": x * 2, "sign": x > 0}

    def examples(self):
        yield torch.zeros(1, 3)
