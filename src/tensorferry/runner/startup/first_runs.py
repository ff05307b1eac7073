"""The examples' first runs, which also show whether a model is random or keeps state."""

from __future__ import annotations

import contextlib
from typing import Any

from tensorferry.errors import Error, listed
from tensorferry.runner.batching.agreement import agree
from tensorferry.runner.batching.variants import Window, variant
from tensorferry.runner.core import Runner
from tensorferry.runner.startup.examples import run_example
from tensorferry.runner.state import State
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode

_VARIES = (
    "the model answers the same request differently each time. Unless it is meant to be random or "
    "to keep state, call eval() on it before you trace or export it, and give dropout "
    "training=self.training"
)


def run_first(runner: Runner, initial: State) -> None:
    """`initial` is the model's state as it was loaded."""
    (name, message), *others = runner.examples.items()
    first = _reply(runner, name, message)
    runner.first_outputs = first
    is_changed = bool(initial.changes())
    initial.restore()
    is_random = not agree(_reply(runner, name, message), first)
    if is_random and not runner.warnings:
        runner.warnings.append(_VARIES)
    if is_changed:
        _report_state(runner, initial, None if is_random else first)
    for name, message in others:
        run_example(runner, name, message)


def _report_state(runner: Runner, initial: State, first: Any) -> None:
    """Tell the user if the model keeps state between calls.

    State keeps changing with further requests. A cache, such as a table of positions, is filled
    once and is not reported.
    """
    name, message = next(iter(runner.examples.items()))
    after_one, affects_answers = State(runner.modules()), False
    with contextlib.suppress(Error):
        affects_answers = first is not None and not agree(_reply(runner, name, message), first)
        initial.restore()
        if runner.bad_index_is_fatal:
            *_, other = runner.examples.values()
        else:
            other = encode(variant(decode(message), Window(0, 1), seed=0, all_integers=False))
        for _ in range(2):
            run_example(runner, name, other)
    if kept := after_one.changes() or (initial.changes() if affects_answers else []):
        initial.restore()
        reset = "It is reset after warmup" if initial.is_as_loaded else "Warmup may change it"
        (runner.warnings if affects_answers else runner.notes).append(
            f"the model keeps state between calls, in {listed(kept, 3)}. {reset}. "
            "From then on each worker has its own state, which all of its callers share"
        )


def _reply(runner: Runner, name: str, message: bytes) -> Any:
    reply = run_example(runner, name, message)
    return reply and decode(reply.to_bytes())
