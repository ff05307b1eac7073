"""What a session adds to a call: python -m benchmarks.sessions [--silero silero_vad.jit]

Each model is served twice, once with sessions and once so that its calls need none.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

import tensorferry
from benchmarks.timing import race, verdict

SAMPLES = 512  # 32 ms of speech
HIDDEN = 128
MOST_ADDED = 0.3


class Step(nn.Module):
    """A small voice activity detector. Its state of 1 KiB is an input and an output."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            nn.Conv1d(1, HIDDEN, 256, 128),
            nn.ReLU(),
            nn.Conv1d(HIDDEN, 64, 3, padding=1),
            nn.ReLU(),
            nn.Conv1d(64, HIDDEN, 3),
            nn.ReLU(),
        )
        self.lstm = nn.LSTMCell(HIDDEN, HIDDEN)
        self.head = nn.Linear(HIDDEN, 1)

    def forward(self, audio: torch.Tensor, state: torch.Tensor) -> dict[str, torch.Tensor]:
        h, c = self.lstm(self.encode(audio[:, None])[..., 0], (state[0], state[1]))
        return {"speech": self.head(h).sigmoid(), "next": torch.stack([h, c])}


class Detector(nn.Module):
    """The same, with the state in an attribute."""

    def __init__(self) -> None:
        super().__init__()
        self.step = Step()
        self.state = torch.zeros(2, 1, HIDDEN)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        output: dict[str, torch.Tensor] = self.step(audio, self.state)
        self.state = output["next"]
        return output["speech"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--silero", type=Path, help="use Silero VAD's TorchScript for found state")
    silero = parser.parse_args().silero
    audio = torch.rand(1, SAMPLES)
    both = audio, torch.zeros(2, 1, HIDDEN)
    step = torch.jit.script(Step().eval())
    found: Any = silero or torch.jit.script(Detector().eval())
    chunk = (audio, 16000) if silero else audio

    with contextlib.ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        pack = functools.partial(tensorferry.pack, store=store, progress=False)
        pack(found, name="found", examples=[chunk])
        pack(found, name="shared", examples=[chunk], state="shared")
        pack(step, name="declared", examples=[both], state={"state": "next"})
        pack(step, name="by_hand", examples=[both])
        server = stack.enter_context(tensorferry.serve(store, engine="native", workers=1))
        client = stack.enter_context(server.client())
        calls = {
            "found": functools.partial(client.session("found").predict, chunk),
            "shared": functools.partial(client.predict, "shared", chunk),
            "declared": functools.partial(client.session("declared").predict, audio),
            "by_hand": functools.partial(client.predict, "by_hand", both),
        }
        race(calls, dict.fromkeys(calls, 200), rounds=1)
        times = race(calls, dict.fromkeys(calls, 100), rounds=20)

    met = []
    for name, other in (("found", "shared"), ("declared", "by_hand")):
        ours, base = times[name].median, times[other].median
        figure = f"{ours:.3f} ms against {base:.3f} ms, {ours / base - 1:+.0%}"
        claim = f"{name} state adds under {MOST_ADDED:.0%}"
        met.append(verdict(claim, figure, ours / base - 1 < MOST_ADDED))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
