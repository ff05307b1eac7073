"""Generators that share something. A request is (generator, argument, number of values)."""

import os
import queue
import random
import threading
import time

import numpy as np
import torch

import tensorferry


class Turns(tensorferry.TensorHandler):
    def load(self, model_dir):
        self.voice = "plain"
        self.heard = []
        self.lock = threading.Lock()
        self.large = torch.nn.Parameter(torch.zeros(4), requires_grad=False)
        return torch.nn.Linear(4, 4)

    def forward(self, kind, argument, count):
        return getattr(self, kind)(argument, count)

    def counts(self, start, count):
        for step in range(count):
            time.sleep(0.002)
            yield start + step, os.getpid(), self.context.get_request_id(0)

    def large_values(self, size, count):
        for step in range(count):
            yield torch.full((size,), step, dtype=torch.uint8)

    def fails_at(self, step, count):
        yield from range(step)
        raise tensorferry.InvalidInput("no more\nlines")

    def dies_at(self, step, count):
        yield from range(step)
        os._exit(1)

    def draws(self, seed, count):
        if seed is not None:
            torch.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
        for _ in range(count):
            time.sleep(0.002)
            yield torch.rand(1).item(), np.random.random(), random.random()

    def casts(self, dtype, count):
        with torch.autocast("cpu", getattr(torch, dtype)), torch.enable_grad():
            for _ in range(count):
                time.sleep(0.002)
                yield self.modes(None, 0)

    def modes(self, _, count):
        return str(self.model(torch.ones(4)).dtype), torch.is_grad_enabled()

    def on_device(self, device, count):
        with torch.device(device):
            for _ in range(count):
                time.sleep(0.002)
                yield str(torch.ones(1).device)

    def speaks(self, voice, count):
        self.voice = voice
        for _ in range(count):
            time.sleep(0.002)
            yield self.voice

    def sets_voice(self, voice, count):
        before, self.voice = self.voice, voice
        return before

    def remembers(self, name, count):
        yield from self.counts(0, count)
        self.heard.append(name)

    def recalls(self, _, count):
        return self.heard

    def sets_header(self, text, count):
        self.context.set_response_header(0, "X-Voice", text)
        yield from range(count)

    def reads_weight(self, _, count):
        for _ in range(count):
            time.sleep(0.002)
            yield self.large[0].item()

    def trains(self, step, count):
        self.large += step

    def locks(self, number, count):
        with self.lock:
            for _ in range(count):
                time.sleep(0.002)
                yield number

    def draws_in_a_thread(self, seed, count):
        values = queue.SimpleQueue()

        def draw():
            torch.manual_seed(seed)
            for _ in range(count):
                time.sleep(0.002)
                values.put(torch.rand(1).item())

        threading.Thread(target=draw).start()
        for _ in range(count):
            yield values.get()
