"""Gathers a model's examples, and runs them as requests."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import EncodeError, Error
from tensorferry.files.mar import EXAMPLE_FILES
from tensorferry.runner.core import Runner
from tensorferry.runner.intake import explained
from tensorferry.runner.request import Request
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import Message, encode
from tensorferry.wire.structure import unwrapped

_MAX_VALUES = 16  # of a stream, which may be endless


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
        fixed, own = runner.settings.kwargs, runner.handler.model.examples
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
def run_example(runner: Runner, name: str, message: bytes, copies: int = 1) -> Message | None:
    """Run an example as real requests, so that what gets compiled and cached suits those too."""
    requests = [Request(name, runner.events) for _ in range(copies)]
    for request in requests:
        request.value = unwrapped(decode(bytearray(message), copy=False))
        request.max_values = _MAX_VALUES
    runner.admit(requests)
    runner.run(requests)
    if error := next((request.error for request in requests if request.error), None):
        raise Error(f"{name} failed: {explained(str(error), decode(message))}")
    reply = requests[0].output
    return reply if isinstance(reply, Message) else None
