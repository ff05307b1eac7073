"""Looks its request up in a table of ten, in the hook that hook.txt names."""

from pathlib import Path

import torch

import tensorferry
from tensorferry.worker.handler import runner_of


class Lookup(tensorferry.TensorHandler):
    def load(self, model_dir):
        self.hook = Path(model_dir, "hook.txt").read_text()
        self.table = torch.arange(10.0, device=self.device)

    def examples(self):
        return [torch.tensor([1]), torch.tensor([2])] if self.hook == "shared pass" else []

    def prepare(self, value):
        if value.item() < 0:
            raise ValueError("an ordinary mistake")
        if self.hook == "prepare":
            self.look_up(value)
            runner_of(self).transfer.wait()
        return value

    def forward(self, index):
        return self.values(index) if "stream" in self.hook else self.look_up(index)

    def values(self, index):
        yield self.table[:1]
        if self.hook == "stream":
            yield self.look_up(index)
        else:
            self.look_up(index)

    def look_up(self, index):
        if self.device.type == "cpu":  # a GPU neither raises nor tells at once
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                runner_of(self).transfer.has_failed |= bool(index.max() > 9)
            index = index.clamp(max=9)
        return self.table[index.to(self.device)]
