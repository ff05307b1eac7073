"""Recurrent models, in a file that is also their handler. The served name chooses the model."""

import itertools
import os
import signal
import time

import torch
from torch import nn

import tensorferry

WIDTH = 4
HIDDEN = 8


class Cell(nn.Module):
    """Its state is an input and an output."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.gru, self.head = nn.GRUCell(WIDTH, HIDDEN), nn.Linear(HIDDEN, 2)

    def forward(self, x, h):
        h = self.gru(x, h)
        return {"y": self.head(h), "next": h}


class Listener(nn.Module):
    """Keeps an LSTM's state and the last chunk, as a voice activity detector does."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.lstm, self.head = nn.LSTMCell(2 * WIDTH, HIDDEN), nn.Linear(HIDDEN, 1)
        self.register_buffer("context", torch.zeros(1, WIDTH))
        self.state = None

    def forward(self, x):
        self.state = self.lstm(torch.cat([self.context, x], 1), self.state)
        self.context.copy_(x)
        return self.head(self.state[0])


class Handler(tensorferry.TensorHandler):
    def load(self, model_dir):
        self.kind = self.context.model_name.partition("_")[0]
        self.heard = []
        self.last = ""
        self.length = torch.zeros(())
        return {"cell": Cell().eval(), "listener": Listener().eval(), "log": self.note}[self.kind]

    def examples(self):
        x = torch.zeros(1, WIDTH)
        return [{"cell": (x, torch.zeros(1, HIDDEN)), "listener": x, "log": "a"}[self.kind]]

    def note(self, word, action=None, argument=None):
        """Answers with the words that it has heard, after it has done what it is told."""
        self.hear(word)
        if action == "fail":
            raise ValueError("as asked")
        if action == "await":
            os.mkfifo(f"{argument}.awaited")
            while not os.access(argument, os.F_OK):
                time.sleep(0.01)
        if action == "die once" and not os.access(argument, os.F_OK):
            os.mkfifo(argument)
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "spell":
            return self.spell(argument)
        return self.manifest["model"]["modelVersion"] if action == "version" else self.text()

    def spell(self, letters):
        for letter in itertools.repeat(".") if letters is None else letters:
            time.sleep(0.002)
            self.hear(letter)
            yield self.text()

    def hear(self, word):
        self.heard.append(word)
        self.last = word
        self.length += 1

    def text(self):
        assert (self.heard[-1], len(self.heard)) == (self.last, self.length)
        return "".join(self.heard)
