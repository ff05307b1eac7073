import torch

import tensorferry


class Count(tensorferry.TensorHandler):
    inputs = {"n": tensorferry.Spec(torch.int32, (1,), values=(None, None))}

    def load(self, model_dir):
        pass

    def forward(self, n):
        for i in range(abs(int(n))):
            yield {"i": torch.tensor([i], dtype=torch.int32)}
        if n < 0:
            raise ValueError("negative")

    def examples(self):
        yield torch.tensor([2], dtype=torch.int32)
