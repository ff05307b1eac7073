"""A model's output as Triton's list of named tensors, for its replies by gRPC and by HTTP."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tensorferry.interop.leaves import leaves_by_name
from tensorferry.interop.protobuf import Piece
from tensorferry.interop.triton.bodies import Request, Written, write_outputs
from tensorferry.protocol.segments import SHARE_FROM_BYTES
from tensorferry.runner.core import Runner
from tensorferry.wire.decoder import header_at_start
from tensorferry.wire.encoder import Message
from tensorferry.wire.header import BARE_NAME, MAX_CACHED_BYTES, remember
from tensorferry.wire.signature import BATCH, Spec, flat_specs
from tensorferry.wire.structure import rebuild
from tensorferry.worker.bodies.translation import value_in

_SCALARS = (bytes, str, int, float)  # Triton represents these as tensors of shape [1]


class _Plan(NamedTuple):
    """For a reply whose every output is one of its message's arrays, byte for byte."""

    head: bytes
    names: tuple[str, ...]  # of those arrays
    spans: tuple[slice, ...]  # where they are in the message


class Replies:
    """`head_for` writes what comes before the tensors' bytes, from their entries."""

    def __init__(self, runner: Runner, head_for: Callable[[list[dict[str, Any]]], bytes]) -> None:
        self._runner = runner
        self._head_for = head_for
        self._plans: dict[object, _Plan | None] = {}

    def write(self, request: Request, output: Any) -> tuple[bytes, list[Piece]]:
        """The head, and the bytes of each binary output. `output` may be a `Message`."""
        if not isinstance(output, Message):
            return self._split(self._tensors_of(request, output))
        key = output.header, request.outputs, request.binary_data_output
        if plan := self._plans.get(key):
            if output.data_size < SHARE_FROM_BYTES:
                return plan.head, list(map(output.to_bytes().__getitem__, plan.spans))
            parts = output.parts()[1]
            return plan.head, [parts[name][1] for name in plan.names]
        tensors = self._tensors_of(request, value_in(output))
        head, raw = self._split(tensors)
        if key not in self._plans and (size := len(key[0]) + len(head)) <= MAX_CACHED_BYTES:
            remember(self._plans, key, _plan_for(request, output, head, tensors), size)
        return head, raw

    def _split(self, tensors: list[Written]) -> tuple[bytes, list[Piece]]:
        head = self._head_for([entry for entry, _ in tensors])
        return head, [data for entry, data in tensors if "data" not in entry]

    def _tensors_of(self, request: Request, output: Any) -> list[Written]:
        request, output = _leaves_asked(request, output)
        specs = dict(flat_specs(self._runner.signature.outputs))
        ranked = [o.name for o in request.outputs if o.class_count]
        return write_outputs(
            request,
            {name: [v] if isinstance(v, _SCALARS) else v for name, v in output.items()},
            self._runner.handler.mapping,
            by_row=[name for name in ranked if _has_rows(specs.get(name), output[name])],
        )


def _plan_for(
    request: Request, reply: Message, head: bytes, tensors: list[Written]
) -> _Plan | None:
    if any("data" in entry or entry["datatype"] in ("BOOL", "BYTES") for entry, _ in tensors):
        return None  # their bytes are rewritten
    header = header_at_start(memoryview(reply.header))
    entries = header.entries
    stand_ins = {name: torch.empty(0, device="cpu") for name in entries}
    name_of = {id(stand_in): name for name, stand_in in stand_ins.items()}
    outline = rebuild(header.fields["value"], lambda _, name: stand_ins[name])
    _, leaves = _leaves_asked(request, outline)
    names = []
    spans = []
    for entry, data in tensors:
        if (name := name_of.get(id(leaves.get(entry["name"])))) is None:
            return None
        _, _, start, stop = entries[name]
        if stop - start != len(data):  # float8 is widened
            return None
        names.append(name)
        spans.append(slice(header.data_start + start, header.data_start + stop))
    return _Plan(head, tuple(names), tuple(spans))


def _leaves_asked(request: Request, output: Any) -> tuple[Request, dict[str, Any]]:
    """Asking for a nested output means asking for all of its leaves."""
    if not request.outputs:
        return request, by_name(output)
    parts = [(o, leaves_by_name(output[o.name], o.name)) for o in request.outputs]
    asked = {name: o._replace(name=name) for o, found in parts for name in found}
    leaves = {name: leaf for _, found in parts for name, leaf in found.items()}
    return request._replace(outputs=tuple(asked.values())), leaves


def by_name(output: Any) -> dict[str, Any]:
    found = leaves_by_name(output)
    is_whole = len(found) == 1 and next(iter(found.values())) is output
    return {BARE_NAME: output} if is_whole else found


def _has_rows(spec: Spec | None, output: Any) -> bool:
    """Whether the output's first axis is the batch, as is assumed unless its size is fixed."""
    if spec is None or spec.shape is None:
        return getattr(output, "ndim", 0) > 1
    return spec.shape[:1] == (BATCH,) or (len(spec.shape) > 1 and type(spec.shape[0]) is not int)
