"""Tells what its worker knows of the GPUs."""

import os

import tensorferry


class Placed(tensorferry.TensorHandler):
    def load(self, model_dir):
        return None

    def forward(self, _):
        return {
            "gpu_id": self.context.system_properties["gpu_id"],
            "visible": os.environ["CUDA_VISIBLE_DEVICES"],
        }
