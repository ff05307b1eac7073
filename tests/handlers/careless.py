"""Habits that are harmless with one caller at a time, and with no warmup."""

import torch

import tensorferry


class Careless(tensorferry.TensorHandler):
    peak = 0

    def load(self, model_dir):
        self.kept = {}
        return lambda x: x / x.abs().max() if x.shape[-1] > 512 else x * 1

    def prepare(self, value):
        if value["user"]:
            kept = self.kept  # so that only running it shows the write
            kept.update(user=value["user"])
        return value["x"]

    def finish(self, output, value):
        self.peak = max(self.peak, value["x"].max().item())
        kept = self.kept
        return {"user": kept.pop("user", None), "y": output, "peak": self.peak}

    def examples(self):
        yield {"x": torch.full((1, 64), 1e6), "user": ""}
