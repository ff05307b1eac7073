"""Chooses the requests: the user's files, the model's examples, or values that are made up."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorferry.bench import made_up
from tensorferry.bench.options import Options
from tensorferry.bench.report import Report
from tensorferry.client.blocking import Client
from tensorferry.errors import DecodeError, Error, InferenceError, InvalidInput, printable, quoted
from tensorferry.files import disk, without_torch
from tensorferry.files.request_files import RequestFiles
from tensorferry.packages import has_model_side
from tensorferry.protocol.failures import read_failure
from tensorferry.wire.decoder import decode
from tensorferry.wire.signature import Signature
from tensorferry.wire.structure import unwrapped
from tensorferry.wire.tensors import is_array
from tensorferry.wire.trees import leaves

_REFUSALS = DecodeError, InferenceError, InvalidInput
_MAX_SHOWN = 6


@dataclass(frozen=True)
class Workload:
    model: str
    options: Options
    values: Sequence[Any]

    def send(self, client: Client, number: int, timing: dict[str, float] | None = None) -> None:
        """Send call number `number`, cycling through the requests."""
        value = self.values[number % len(self.values)]
        version = self.options.version
        if not self.options.raw:
            client.predict(self.model, value, version=version, timing=timing)
            return
        reply = client.predict(self.model, fields=value, raw=True, version=version, timing=timing)
        failure = read_failure(memoryview(reply))
        if failure and failure.request_id:  # an error from a TensorHandler, not an answer
            raise failure


def choose(client: Client, report: Report) -> Workload:
    """Requests that the model takes. Describes them in the report."""
    options = report.options
    has_files = options.files or options.named
    if options.raw:  # a handler with its own formats would raise if asked for a signature
        return _from_files(client, report, None)
    try:
        signature = client.signature(report.model, version=options.version)
    except _REFUSALS:
        if has_files:
            return _for_other_handler(client, report)
        raise Error(
            f"{quoted(report.model)} has no signature, as its handler is not a TensorHandler. Give "
            f"a file to send: tensorferry bench {printable(options.name)} FILE --raw"
        ) from None
    if has_files:
        return _from_files(client, report, signature)
    if not options.shape and (examples := _examples(options)):
        return _tried(client, report, "examples", examples)
    return _first_accepted_guess(client, report, signature)


def _tried(
    client: Client, report: Report, source: str, values: list[Any], notes: Sequence[str] = ()
) -> Workload:
    workload = Workload(report.model, report.options, values)
    try:
        workload.send(client, 0)
    except InferenceError:  # a model that fails now and then is still worth measuring
        workload.send(client, 0)
    report.requests = {"source": source, "count": len(values), "first": _described(values[0])}
    report.notes += notes
    return workload


def _from_files(client: Client, report: Report, signature: Signature | None) -> Workload:
    options = report.options
    files = RequestFiles(options.named, signature, options.dtype, report.notes.append)
    values = [value for path in options.files or [None] for value in files.read(path)]
    return _tried(client, report, "files", values)


def _for_other_handler(client: Client, report: Report) -> Workload:
    """A handler with no signature may read tensorferry's format, but more often has its own."""
    try:
        return _from_files(client, report, Signature(takes_other_inputs=True))
    except _REFUSALS as error:
        raise Error(
            f"{str(error).rstrip('.')}. The handler of {quoted(report.model)} is not a "
            "TensorHandler; to send it a file as it is, add --raw"
        ) from None


def _first_accepted_guess(client: Client, report: Report, signature: Signature) -> Workload:
    """A signature does not always say which values are valid, so try a few guesses."""
    options = report.options
    advice = (
        f"Give a request as a file: tensorferry bench {printable(options.name)} FILE. "
        "A .mar file will do, if it was packed with examples"
    )
    refusals = []
    try:
        for value, notes in made_up.guesses(signature, options.shape or ()):
            try:
                return _tried(client, report, "signature", [value], notes)
            except (InvalidInput, InferenceError) as error:
                refusals.append(f"({_described(value)}): {str(error).rstrip('.')}")
    except made_up.TooVague as error:
        raise Error(f"cannot make up a request, as {error}. {advice}") from None
    sizes = "" if options.shape else ". If only the sizes are wrong, give --shape"
    raise Error(f"the model refused a made-up request {refusals[0]}. {advice}{sizes}")


def _examples(options: Options) -> list[Any]:
    """Workers do not serve their examples, so a running model's are found only on this host."""
    if options.archive:
        with disk.opened(options.archive) as file:
            return without_torch.examples_in(file)
    if not has_model_side():
        return []
    from tensorferry.engines.info import ServerInfo
    from tensorferry.engines.manage.api import FAILURES, Management, own_facts
    from tensorferry.engines.manage.finding import find_server

    with contextlib.suppress(Error, *FAILURES):
        folder = find_server(options.address)
        info = ServerInfo.read(folder)
        if info.on_ray:
            path = info.on_ray.get(options.name, {}).get(options.version or "", "")
            with disk.opened(Path(path)) as file:
                return without_torch.examples_in(file)
        model = Management(info.settings, folder).describe(options.name, options.version)
        unpacked = folder / "store" / str(own_facts(model).get("folder", model["modelUrl"]))
        paths = sorted(unpacked.glob(without_torch.EXAMPLE_FILES))
        return [unwrapped(decode(path.read_bytes())) for path in paths]
    return []


def _described(request: Any) -> str:
    """Such as `ids int64 [1, 16], mask bool [1, 16]`."""
    parts = []
    for path, leaf in leaves(request).items():
        if is_array(leaf):
            summary = f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}"
        elif isinstance(leaf, (bytes, str)):
            summary = f"({len(leaf):,} {'bytes' if isinstance(leaf, bytes) else 'characters'})"
        else:
            summary = f"({leaf!r})"
        parts.append(f"{'.'.join(map(str, path))} {summary}".lstrip())
    return printable(", ".join(parts[:_MAX_SHOWN] + ["..."] * (len(parts) > _MAX_SHOWN)))
