"""The examples' first runs, which also show whether a model is random or keeps state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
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
_ONLY_ONCE = (
    "It worked the first time. What an example changes is put back before the next one runs, so "
    "do in load whatever may be done only once"
)


def run_first(runner: Runner, loaded: State) -> tuple[State, bool]:
    """Returns the state after one example, and whether `loaded` holds all that examples change."""
    (name, message), *others = runner.examples.items()
    first = _reply(runner, name, message)
    runner.first_outputs = first
    is_changed = bool(loaded.changes())
    is_reset = loaded.restore()
    try:
        varies = not agree(_reply(runner, name, message), first) and is_reset
    except Error as error:
        raise Error(f"{error}. {_ONLY_ONCE}") from None
    if varies and not runner.warnings:
        runner.warnings.append(_VARIES)
    after_one = runner.state.snapshot() if is_changed else loaded
    if is_changed:
        _report_state(runner, loaded, after_one, None if varies else first)
    for name, message in others:
        run_example(runner, name, message)
    # How far an iterator has come cannot be saved, so it may be why the answer varies.
    has_iterator = varies and any(
        isinstance(p.holder, Iterator) for p in runner.state.reach().places.values()
    )
    return after_one, not has_iterator


def other_request(runner: Runner) -> bytes:
    """A request that is likely to be valid, and to differ from the first example."""
    first, *_, last = [*runner.examples.values()] * 2
    if runner.bad_index_is_fatal:
        return last
    return encode(variant(decode(first), Window(0, 1), seed=0, all_integers=False))


def _report_state(runner: Runner, loaded: State, after_one: State, first: Any) -> None:
    """Tell the user if the model keeps state between calls.

    State keeps changing with further requests. A cache, such as a table of positions, is filled
    once and is not reported.
    """
    name, message = next(iter(runner.examples.items()))
    affects_answers = False
    with contextlib.suppress(Error):
        affects_answers = first is not None and not agree(_reply(runner, name, message), first)
        for _ in range(2):
            run_example(runner, name, other_request(runner))
    kept = after_one.changes() or (loaded.changes() if affects_answers else [])
    runner.passes_can_be_undone = after_one.restore()
    if kept:
        (runner.warnings if affects_answers else runner.notes).append(
            f"the model keeps state between calls, in {listed(kept, 3)}. It is reset after "
            "warmup. From then on each worker has its own state, which all of its callers share"
        )


def _reply(runner: Runner, name: str, message: bytes) -> Any:
    reply = run_example(runner, name, message)
    return reply and decode(reply.to_bytes())
