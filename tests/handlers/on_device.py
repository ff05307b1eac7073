"""Gives large replies from one reused buffer, on a GPU or on what stands in for one."""

import os
import sys

import torch

import tensorferry
from tensorferry.runner import devices
from tensorferry.worker.handler import runner_of


class OnDevice(tensorferry.TensorHandler):
    def initialize(self, context):
        if context.model_yaml_config.get("pretends"):
            import late

            late.install(setattr)
        super().initialize(context)

    def load(self, model_dir):
        self.output = torch.zeros(2**18, device=self.device)
        self.table = torch.arange(10.0, device=self.device)

    def forward(self, action, x=None):
        if action == "status":
            return {
                "pid": os.getpid(),
                "device": str(self.device),
                "direct": sys.direct_copies,
                "has_started_cuda": torch.cuda.is_initialized(),
            }
        if self.device.type == "cuda":
            torch.cuda._sleep(10**6)
        elif x.max() > 9:  # a GPU neither raises nor tells at once
            runner_of(self).transfer.has_failed = True
            x = x.clamp(max=9)
        return self.output.copy_(self.table[x])


def counting(self, tensor, place=None, download=devices.CudaTransfer._download):
    sys.direct_copies += place is not None
    return download(self, tensor, place)


sys.direct_copies = 0  # where the check for state between requests does not look
devices.CudaTransfer._download = counting
