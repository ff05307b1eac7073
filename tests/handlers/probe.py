"""Does what its request says: (action, argument)."""

import os
import signal
import sys
import time

import torch

import tensorferry


class Probe(tensorferry.TensorHandler):
    inputs = {"action": tensorferry.Spec(str), "argument": tensorferry.Spec(optional=True)}

    def load(self, model_dir):
        self.scratch = torch.zeros(3, device=self.device)

    def forward(self, action, argument=None):
        return getattr(self, f"do_{action}")(argument)

    def do_echo(self, value):
        return value

    def do_numpy(self, tensor):
        return {"array": tensor.numpy(force=True).T, "mean": tensor.numpy(force=True).mean()}

    def do_status(self, tensor):
        return {
            "pid": os.getpid(),
            "version": self.manifest["model"].get("modelVersion"),
            "inference_mode": torch.is_inference_mode_enabled(),
            "device": None if tensor is None else str(tensor.device),
            "batch": len(self.context.request_ids),
        }

    def do_route(self, _):
        """Who answered, and whether the call came directly: by gRPC, our client adds a field."""
        is_direct = set(self.context.get_all_request_header(0)) == {"data"}
        return self.do_status(None) | {"direct": is_direct}

    def do_fork(self, _):
        """A child that outlives the worker, as a DataLoader's may."""
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        return child

    def do_mark(self, request):
        path, seconds, size = request
        with open(path, "a") as marks:  # noqa: PTH123
            marks.write("x")
        time.sleep(seconds)
        return torch.zeros(size, dtype=torch.uint8)

    def do_overwritten(self, request):
        number, size = request
        if len(getattr(self, "large", ())) != size:
            self.large = torch.empty(size, dtype=torch.uint8)
        return self.large.fill_(number)

    def do_zeros(self, size):
        return torch.zeros(1, dtype=torch.uint8, device=self.device).expand(size)

    def do_count(self, size):
        self.calls = getattr(self, "calls", 0) + 1
        return self.calls, torch.zeros(size, dtype=torch.uint8)

    def do_fill(self, request):
        seconds, number, size = request
        time.sleep(seconds)
        return torch.full((size,), number, dtype=torch.uint8)

    def do_yield(self, values):
        for value in values:
            if isinstance(value, tuple):
                value = self.forward(*value)
            yield value

    def do_prefill(self, number):
        self.state = number
        return (self.state + step for step in range(3))

    def do_endless(self, seconds):
        self.kept = 0
        try:
            while True:
                yield self.scratch.fill_(self.kept)
                time.sleep(seconds)
                self.kept += 1
        finally:
            self.kept = ("closed", self.kept)

    def do_slow_count(self, seconds):
        time.sleep(seconds)
        return self.do_count(0)[0]

    def do_die_once(self, path):
        if not os.access(path, os.F_OK):
            os.mkfifo(path)
            self.do_die(None)
        return os.getpid()

    def do_go_alone(self, _):
        """A stream that changes the handler has its worker to itself."""
        self.changed_at = time.time()

    def do_keep(self, tensor):
        self.kept = tensor

    def do_kept(self, _):
        return self.kept

    def do_die_midstream(self, size):
        from tensorferry.worker import intermediate as sending

        send_all = sending._send_all
        sending._send_all = lambda *chunk: (send_all(*chunk), time.sleep(0.2), self.do_die(None))
        return self.do_zeros(size)

    def do_allocate(self, size):
        return torch.empty(size, dtype=torch.uint8, device=self.device)[:1]

    def do_scratch(self, number):
        return self.scratch.fill_(number)

    def do_index(self, index):
        return self.scratch[index]

    def do_sleep(self, seconds):
        time.sleep(seconds)

    def do_await_file(self, path):
        while not os.access(path, os.F_OK):
            time.sleep(0.01)

    def do_threads(self, _):
        return torch.get_num_threads()

    def do_raise(self, text):
        raise ValueError(text)

    def do_refuse(self, text):
        raise tensorferry.InvalidInput(text)

    def do_exit(self, code):
        sys.exit(code)

    def do_unsendable(self, _):
        return {"fine": 1, "odd": {2}}

    def do_die(self, _):
        os.kill(os.getpid(), signal.SIGKILL)

    def do_lose_device(self, _):
        from tensorferry.worker.handler import runner_of

        def wait():
            raise RuntimeError("CUDA error: device-side assert triggered")

        vars(runner_of(self).transfer).update(wait=wait, is_host=False)
