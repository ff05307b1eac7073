"""Says which replica has answered."""

import time

import ray.serve

import tensorferry


class Where(tensorferry.TensorHandler):
    def load(self, model_dir):
        self.replica = ray.serve.get_replica_context().replica_tag
        self.version = self.context.manifest["model"]["modelVersion"]

    def forward(self, x, seconds):
        time.sleep(seconds)
        return x, self.version, self.replica
