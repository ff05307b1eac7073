"""What a replica's handler forks works as usual, and ends with the replica."""

import subprocess
import sys

SCRIPT = """
import multiprocessing, os, subprocess, time
from tensorferry.engines.ray import children

children.end_with_this_process()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(abs, [-1, -2]), flush=True)
subprocess.run(["echo", "ran"], preexec_fn=os.setsid)
if not os.fork():
    os.fork()
    time.sleep(30)
    print("outlived", flush=True)
os._exit(0)
"""


def test_children_and_grandchildren_end_with_their_replica():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert run.stdout == "[1, 2]\nran\n", run.stderr
