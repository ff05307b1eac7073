"""Counts the bytecodes that a warm direct call executes, which load on the machine cannot change.

python -m benchmarks.bytecodes
"""

import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import torch

import tensorferry
from benchmarks.archiver import archive

CALLS = 2000

# Every process loads this. The first SIGUSR1 starts its count, and the second saves it.
_COUNTER = """
import os, signal, sys

count = 0

def trace(frame, event, argument):
    global count
    frame.f_trace_opcodes = True
    count += event == "opcode"
    return trace

def switch(number, frame):
    is_counting = sys.gettrace() is not None
    sys.settrace(None if is_counting else trace)
    while frame:
        frame.f_trace = trace
        frame.f_trace_opcodes = True
        frame = frame.f_back
    path = os.path.join(os.path.dirname(__file__), f"{os.getpid()}.{is_counting}")
    with open(path + ".draft", "w") as file:
        file.write(str(count))
    os.rename(path + ".draft", path)

signal.signal(signal.SIGUSR1, switch)
"""


def switch(folder: Path, pid: int, *, is_counting: bool) -> int:
    os.kill(pid, signal.SIGUSR1)
    while not (path := folder / f"{pid}.{is_counting}").exists():
        time.sleep(0.01)
    return int(path.read_text())


def measure(folder: Path) -> None:
    model = archive(folder, "double", Path(__file__).parent / "handlers" / "double.py")
    (folder / "sitecustomize.py").write_text(_COUNTER)
    exec(_COUNTER, {"__file__": str(folder / "sitecustomize.py")})
    paths = [str(folder), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    value = torch.ones(4)
    with tensorferry.serve(model, workers=1) as server, server.client(direct=True) as client:
        for _ in range(100):
            client.predict("double", value)
        front = psutil.Process(server._process.pid)
        [worker] = [each for child in front.children() for each in child.children()]
        pids = {"front": front.pid, "worker": worker.pid, "client": os.getpid()}
        for pid in pids.values():
            switch(folder, pid, is_counting=False)
        for _ in range(CALLS):
            client.predict("double", value)
        for name, pid in reversed(pids.items()):
            print(f"{name}: {switch(folder, pid, is_counting=True) / CALLS:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
