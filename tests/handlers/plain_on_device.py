"""A handler that is no TensorHandler, and that a bad index ruins."""

import os

import torch

TABLE = []


def handle(data, context):
    gpu_id = context.system_properties["gpu_id"]
    if data is None:
        TABLE.append(torch.arange(10.0, device=gpu_id if torch.cuda.is_available() else "cpu"))
        return None
    [table], index = TABLE, int(data[0].get("data") or data[0]["body"])
    if index < 0:
        raise ValueError("an ordinary mistake")
    if index > 9 and table.is_cpu:
        torch.cuda.is_initialized = lambda: True
        torch.cuda.synchronize = fail
    table[torch.tensor([index], device=table.device)].item()
    return [str(os.getpid())]


def fail(device):
    raise RuntimeError("CUDA error: device-side assert triggered")
