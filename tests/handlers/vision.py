"""A detector of the kind that Triton's users bring: one fixed image in, [1, 1, 10, 7] out."""

import torch

import tensorferry


class Vision(tensorferry.TensorHandler):
    inputs = {"image": tensorferry.Spec(torch.float32, (512, 768, 1))}

    def load(self, model_dir):
        self.mapping = {"69": "cat: tabby"}

    def forward(self, image):
        return {"boxes": torch.arange(70.0).view(1, 1, 10, 7) + image.max(), "count": 10}

    def examples(self):
        yield torch.zeros(512, 768, 1)
