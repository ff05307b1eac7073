"""One batch on a device that a bad index ruins. A real GPU needs a process for each batch."""

import json
import os
import select
import socket
import sys
from collections.abc import Generator
from pathlib import Path
from unittest import mock

import torch

import tensorferry
from benchmarks.loader import Worker
from tensorferry.protocol.failures import write_failure
from tensorferry.runner import devices
from tensorferry.runner.request import Request
from tests.paths import TEST_HANDLERS


class LateFaults(devices.Transfer):
    """As a GPU does, it tells of a fault only when it is waited for, and from then on."""

    has_failed = False

    def __init__(self, device):
        super().__init__(device)
        self.is_host = False

    def wait(self):
        if self.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")


def run(folder, gpu_id, hook, batches, alone=False):
    """Each request's outcome, and whether the worker is to end. It is kept in `run.worker`."""
    transfer_for = LateFaults if gpu_id is None else devices.transfer_for
    (folder / "hook.txt").write_text(hook)
    with mock.patch.object(devices, "transfer_for", transfer_for):
        worker = run.worker = Worker(folder, TEST_HANDLERS / "lookup.py", gpu_id)
    ours, theirs = socket.socketpair()
    with ours, theirs, torch.inference_mode():
        worker.handler.context.cl_socket = ours
        outcomes = [_outcomes(worker.runner, hook, batch, alone) for batch in batches]
        return [outcomes, bool(select.select([ours], [], [], 0)[0])]


def _outcomes(runner, hook, numbers, alone):
    requests = [Request("request", runner.events) for _ in numbers]
    for request, number in zip(requests, numbers):
        request.value, request.alone = torch.tensor([number]), alone
        request.wants_stream = "stream" in hook
    runner.admit(requests)
    runner.run(requests)
    return list(map(_outcome, requests))


def _outcome(request):
    replies = request.output if isinstance(request.output, Generator) else [request.output]
    with request.during("forward"):
        values = [tensorferry.decode(reply.to_bytes()).item() for reply in replies if reply]
    if request.error is None:
        return values[-1]
    error = json.loads(write_failure(request.error, 2**16))
    return f"{error['code']}, retry {error['retry']}" if "retry" in error else error["code"]


if __name__ == "__main__":
    print(json.dumps(run(Path(sys.argv[1]), 0, *json.loads(sys.argv[2]))), flush=True)
    os._exit(0)  # or freeing the pinned buffers would abort
