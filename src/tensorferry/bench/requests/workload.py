"""Chooses the requests, and makes sure that the model takes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorferry.bench.options import Options
from tensorferry.bench.requests import made_up, reading
from tensorferry.client.blocking import Client
from tensorferry.client.route import FROM_OTHER_HANDLERS
from tensorferry.errors import Error, InferenceError, InvalidInput, printable, quoted
from tensorferry.protocol.failures import read_failure
from tensorferry.wire.signature import Signature
from tensorferry.wire.tensors import is_array
from tensorferry.wire.trees import leaves

_MAX_SHOWN = 6


@dataclass(frozen=True)
class Workload:
    model: str
    version: str | None
    source: str  # "files", "examples" or "signature"
    values: Sequence[Any]
    notes: Sequence[str] = ()
    is_raw: bool = False

    def send(self, client: Client, number: int, timing: dict[str, float] | None = None) -> None:
        """Send call number `number`, cycling through the requests."""
        value = self.values[number % len(self.values)]
        if not self.is_raw:
            client.predict(self.model, value, version=self.version, timing=timing)
            return
        reply = client.predict(
            self.model, fields=value, raw=True, version=self.version, timing=timing
        )
        failure = read_failure(memoryview(reply))
        if failure and failure.request_id:  # an error from a TensorHandler, not an answer
            raise failure

    def check(self, client: Client) -> None:
        """Tries twice, as a model that fails now and then is still worth measuring."""
        try:
            self.send(client, 0)
        except InferenceError:
            self.send(client, 0)

    def first(self) -> str:
        """Describes the first request, such as `ids int64 [1, 16], mask bool [1, 16]`."""
        parts = [
            f"{'.'.join(map(str, path))} {_summary(leaf)}".lstrip()
            for path, leaf in leaves(self.values[0]).items()
        ]
        return printable(", ".join(parts[:_MAX_SHOWN] + ["..."] * (len(parts) > _MAX_SHOWN)))


def choose(
    client: Client, model: str, options: Options, find_examples: Callable[[], list[Any]]
) -> Workload:
    new = functools.partial(Workload, model, options.version)
    if options.raw:  # a handler with its own formats would raise if asked for a signature
        workload = new("files", reading.raw_fields(options), is_raw=True)
    elif options.files or options.named:
        if (signature := _signature(client, model, options)) is None:
            return _for_other_handler(client, new, options)
        workload = new("files", *reading.requests(options, signature))
    elif (signature := _signature(client, model, options)) is None:
        raise Error(
            f"{quoted(model)} has no signature, as its handler is not a TensorHandler. Give a "
            f"file to send: tensorferry bench {printable(options.name)} FILE --raw"
        )
    elif not options.shape and (examples := find_examples()):
        workload = new("examples", examples)
    else:
        return _first_accepted(client, new, signature, options)
    workload.check(client)
    return workload


def _signature(client: Client, model: str, options: Options) -> Signature | None:
    try:
        return client.signature(model, version=options.version)
    except FROM_OTHER_HANDLERS:
        return None


def _for_other_handler(client: Client, new: Callable[..., Workload], options: Options) -> Workload:
    """A handler with no signature may read tensorferry's format, but more often has its own."""
    try:
        workload = new("files", *reading.requests(options, Signature(takes_other_inputs=True)))
        workload.check(client)
    except FROM_OTHER_HANDLERS as error:
        raise Error(
            f"{str(error).rstrip('.')}. The handler of {quoted(options.name)} is not a "
            "TensorHandler; to send it a file as it is, add --raw"
        ) from None
    return workload


def _first_accepted(
    client: Client, new: Callable[..., Workload], signature: Signature, options: Options
) -> Workload:
    """A signature does not always say which values are valid, so try a few guesses."""
    advice = (
        f"Give a request as a file: tensorferry bench {printable(options.name)} FILE. "
        "A .mar file will do, if it was packed with examples"
    )
    refusals = []
    try:
        for value, notes in made_up.guesses(signature, options.shape):
            workload = new("signature", [value], notes)
            try:
                workload.check(client)
                return workload
            except (InvalidInput, InferenceError) as error:
                refusals.append(f"({workload.first()}): {str(error).rstrip('.')}")
    except made_up.TooVague as error:
        raise Error(f"cannot make up a request, as {error}. {advice}") from None
    sizes = "" if options.shape else ". If only the sizes are wrong, give --shape"
    raise Error(f"the model refused a made-up request {refusals[0]}. {advice}{sizes}")


def _summary(leaf: Any) -> str:
    if is_array(leaf):
        return f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}"
    if isinstance(leaf, (bytes, str)):
        return f"({len(leaf):,} {'bytes' if isinstance(leaf, bytes) else 'characters'})"
    return f"({leaf!r})"
