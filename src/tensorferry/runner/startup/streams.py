"""Tries whether streams share state that a worker would see too late, or never, as in a file."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Generator
from typing import Any

import torch

from tensorferry.errors import Error, listed
from tensorferry.runner.batching.agreement import agree
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Request
from tensorferry.runner.startup.examples import other_request, run_example
from tensorferry.runner.startup.state import Finding
from tensorferry.runner.state.snapshot import random_state
from tensorferry.runner.turns import Turns
from tensorferry.wire.decoder import decode
from tensorferry.wire.structure import unwrapped

_VALUES = 4


def settle_streams(runner: Runner, finding: Finding) -> None:
    """A worker finds every other obstacle for itself, as each stream runs."""
    if not runner.yields or runner.settings.streams == 1:
        return
    if finding.labels and not finding.is_state:  # perhaps only at its end, with others open
        _run_each_alone(runner, f"it writes to {listed(finding.labels, 3)}")
        return
    alone = _first_values(runner, is_interrupted=False)
    interrupted = _first_values(runner, is_interrupted=True)
    if interrupted is None or agree(interrupted, alone):
        return
    if agree(_first_values(runner, is_interrupted=False), alone):  # or they vary anyway
        _run_each_alone(runner, "another call changes its later values")


def _run_each_alone(runner: Runner, why: str) -> None:
    runner.settings = dataclasses.replace(runner.settings, streams=1)
    runner.notes.append(f"each stream has its worker to itself, as {why}")


@torch.inference_mode()
def _first_values(runner: Runner, *, is_interrupted: bool) -> list[Any] | None:
    """Those of the first example. None if a worker would see that it cannot be interrupted."""
    name, message = next(iter(runner.examples.items()))
    request = Request(name, runner.events)
    request.value = unwrapped(decode(bytearray(message), copy=False))
    request.wants_stream = True
    runner.admit([request])
    runner.run([request])
    if not isinstance(request.output, Generator):
        return None
    seeds = random_state(runner.handler.device)
    turns = Turns(runner.state, runner.handler.device)
    turns.take_handler_as_it_is()
    turn = turns.begin()
    found: list[Any] = []
    try:
        with contextlib.closing(request.output) as values:
            for value in itertools.islice(values, _VALUES):
                found.append(decode(value.to_bytes()))
                if is_interrupted and len(found) == 1:
                    if turn.obstacle() or turns.changes():
                        return None
                    turn.swap()
                    _run_others(runner)
                    turn.swap()
    except Exception as cause:
        found.append(type(cause).__name__)
    finally:
        seeds.restore()
    return found


def _run_others(runner: Runner) -> None:
    *_, (name, last) = runner.examples.items()
    for message in (other_request(runner), last)[: len(runner.examples)]:
        with contextlib.suppress(Error):  # one that is made up may be invalid
            run_example(runner, name, message)
