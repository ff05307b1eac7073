import torch

import tensorferry


class Total(tensorferry.TensorHandler):
    inputs = {"x": tensorferry.Spec(torch.float32, (1, 1))}

    def load(self, model_dir):
        self.total = torch.zeros(1, 1)

    def forward(self, x):
        self.total = self.total + x
        return {"sum": self.total}

    def examples(self):
        yield torch.ones(1, 1)
