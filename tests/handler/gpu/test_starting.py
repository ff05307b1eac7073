"""What must not start CUDA, as a process that is forked afterwards could not use it."""

import subprocess
import sys

from tests.handler.gpu.marks import on_gpu
from tests.paths import PROBE

STEPS = f"""
from tensorferry.worker import zygote
zygote.import_usual()
zygote.import_export()
check("what workers fork from")

from tensorferry import TensorHandler
check("importing TensorHandler")

import tensorferry
with tensorferry.load({str(PROBE)!r}, config={{"deviceType": "cpu"}}) as model:
    assert model.predict(("status", torch.ones(1)))["device"] == "cpu"
check("a model on the CPU")
"""
# In a build with CUDA, each of these can start it.
RECORDING = """
import torch, traceback
calls = []
def recorded(*args):
    calls.append("".join(traceback.format_stack(limit=4)))
    return 0
for name in ("is_available", "device_count", "_lazy_init", "get_device_capability"):
    setattr(torch.cuda, name, lambda *args: recorded())

def check(step):
    assert not calls, f"{step}: {calls[0]}"
    print("clean")
"""
FORKING = """
import os, torch

def check(step):
    if not (child := os.fork()):
        torch.set_num_threads(1)
        os._exit(int(torch.ones(1, device="cuda").item() != 1))
    assert os.waitpid(child, 0)[1] == 0, step
    print("clean", flush=True)
"""


def run(source):
    output = subprocess.check_output([sys.executable, "-c", source + STEPS], text=True)
    assert output.splitlines().count("clean") == 3


def test_nothing_asks_about_gpus():
    run(RECORDING)


@on_gpu
def test_a_fork_can_use_the_gpu_after_each_step():
    run(FORKING)
