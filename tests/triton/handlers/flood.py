import time
from pathlib import Path

import torch

import tensorferry


class Flood(tensorferry.TensorHandler):
    """Yields more than a connection holds, and makes the file once it is closed."""

    inputs = {"path": tensorferry.Spec(str)}

    def load(self, model_dir):
        pass

    def forward(self, path):
        try:
            while True:
                yield torch.zeros(2**20, dtype=torch.uint8)
                time.sleep(0.1)
        finally:
            Path(path).touch()
