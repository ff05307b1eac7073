"""Answers with its call's id. The request's first number says what else to do."""

import os
import sys
import time
from pathlib import Path

import torch

import tensorferry

FAIL_IN = {"prepare": 1, "finish": 3}
WAIT, DIE, PRINT, REFUSE = 4, 5, 6, 7


class Named(tensorferry.TensorHandler):
    inputs = {"x": tensorferry.Spec(torch.float32, (None, 2), values=(0, 1000))}

    def load(self, model_dir):
        pass

    def examples(self):
        return [torch.zeros(1, 2), torch.full((2, 2), 0.5)]

    def prepare(self, value):
        action = value[0, 0].item()
        if action == WAIT:
            gate = Path(self.model_yaml_config["gate"])
            gate.with_suffix(".reached").touch()
            while not gate.exists():
                time.sleep(0.01)
        if action == DIE:
            os._exit(3)
        if action == PRINT:
            print('{"time": 1}\nplain \x1b[0m')
            print("on stderr", file=sys.stderr)
        if action == REFUSE:
            raise tensorferry.InvalidInput("not today")
        if action == FAIL_IN["prepare"]:
            raise ValueError("no luck in\nprepare")
        return value

    def forward(self, x):
        return x * 2

    def finish(self, output, value):
        if value[0, 0] == FAIL_IN["finish"]:
            raise ValueError("no luck in finish")
        header = self.context.get_request_header(0, "x-own")
        return {"y": output, "id": self.context.get_request_id() or "", "own": header}
