"""Knows nothing of tensorferry. A file that its config names says how its next load goes."""

import json
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from ts.handler_utils.utils import send_intermediate_predict_response

INHERITED = {
    "base_handler": "ts.torch_handler.base_handler" in sys.modules,
    "cuda": torch.cuda.is_initialized(),
}
DRAWN = [random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()]


def handle(data, context):
    folder = Path(context.model_yaml_config["folder"])
    if data is None:
        return load(folder)
    action, *numbers = bytes(data[0]["body"]).decode().split()
    if action == "die":
        os._exit(3)
    if action == "kind":  # as BaseHandler decides it
        is_explanation = context.get_request_header(0, "explain") == "True"
        return ["explanations" if is_explanation else "predictions"] * len(data)
    if action == "stream":
        stream(context, *map(int, numbers))
        return [b""]
    return [json.dumps({"pid": os.getpid(), "inherited": INHERITED})]


def load(folder):
    with (folder / "loads").open("a") as loads:
        loads.write(json.dumps({"at": time.monotonic(), "drawn": DRAWN}) + "\n")
    fate = (folder / "fate").read_text()
    if fate == "raise":
        raise ValueError("no weights today")
    if fate == "hang":
        time.sleep(600)


def stream(context, count, size):
    for number in range(count):
        part = bytes([number % 256]) * size
        send_intermediate_predict_response([part], context.request_ids, "more", 200, context)
