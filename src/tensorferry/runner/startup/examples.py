"""Gathers a model's examples, and runs them as requests.

Their first runs also show whether the model is random.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import EncodeError, Error
from tensorferry.files.mar import EXAMPLE_FILES
from tensorferry.runner.batching.agreement import agree
from tensorferry.runner.batching.variants import Window, variant
from tensorferry.runner.core import Runner
from tensorferry.runner.intake import explained
from tensorferry.runner.request import Events, Request
from tensorferry.runner.sessions.session import Session
from tensorferry.runner.state.snapshot import State
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import Message, encode
from tensorferry.wire.structure import unwrapped

_MAX_VALUES = 16  # of a stream, which may be endless

_VARIES = (
    "the model answers the same request differently each time. Unless it is meant to be random or "
    "to keep state, call eval() on it before you trace or export it, and give dropout "
    "training=self.training"
)
_ONLY_ONCE = (
    "It worked the first time. What an example changes is put back before the next one runs, so "
    "do in load whatever may be done only once"
)


def example_files(runner: Runner) -> list[Path]:
    return sorted(runner.folder.glob(EXAMPLE_FILES))


def gather_examples(runner: Runner, *, use_exported_example: bool) -> dict[str, Any]:
    """The examples, keyed by the names that messages use for them."""
    packed = [] if "examples" in runner.own_hooks else example_files(runner)
    names = [path.stem for path in packed]
    values = runner.handler.examples()
    if isinstance(values, (torch.Tensor, dict, str, bytes)):
        raise Error("examples() has to yield requests, or return a list of them")
    values = list(values)
    if not values and use_exported_example:
        fixed = runner.settings.kwargs
        own = runner.handler.model.examples
        values = [{key: item for key, item in e.items() if key not in fixed} for e in own]
        names = ["the exported program's example"]
    examples = {}
    for number, value in enumerate(values, 1):
        name = names[number - 1] if names else f"example {number}"
        try:
            examples[name] = decode(encode(value))
        except EncodeError as error:
            raise Error(f"{name} could not be a request: {error}") from None
    return examples


@torch.inference_mode()
def run_example(
    runner: Runner,
    name: str,
    message: bytes,
    copies: int = 1,
    *,
    session: Session | None = None,
    events: Events | None = None,
) -> Message | None:
    """Run an example as real requests, so that what gets compiled and cached suits those too."""
    requests = [Request(name, events or runner.events) for _ in range(copies)]
    for request in requests:
        request.value = unwrapped(decode(bytearray(message), copy=False))
        request.max_values = _MAX_VALUES
        request.session = session
    runner.admit(requests)
    runner.run(requests)
    if error := next((request.error for request in requests if request.error), None):
        raise Error(f"{name} failed: {explained(str(error), decode(message))}")
    runner.yields |= requests[0].yields
    reply = requests[0].output
    return reply if isinstance(reply, Message) else None


def run_first(runner: Runner, loaded: State) -> tuple[State, bool]:
    """Returns the state after one example, and whether two runs of it have differed."""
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
    for name, message in others:
        run_example(runner, name, message)
    return after_one, varies


def other_request(runner: Runner) -> bytes:
    """A request that is likely to be valid, and to differ from the first example."""
    first, *_, last = [*runner.examples.values()] * 2
    if runner.bad_index_is_fatal:
        return last
    return encode(variant(decode(first), Window(0, 1), seed=0, all_integers=False))


def _reply(runner: Runner, name: str, message: bytes) -> Any:
    reply = run_example(runner, name, message)
    return reply and decode(reply.to_bytes())
