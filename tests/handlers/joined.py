import torch

import tensorferry


class Joined(tensorferry.TensorHandler):
    def load(self, model_dir):
        return torch.nn.Linear(3, 2)

    def examples(self):
        yield torch.zeros(1, 3)
