"""HTTP bodies that are not tensorferry messages: JSON, files, text and forms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensorferry.files.binary.numpy_files import read_npy
from tensorferry.interop.fields import BINARY, CSV, JSON, URL_ENCODED
from tensorferry.interop.plain import bodies, replies
from tensorferry.interop.plain.instances import (
    BODY_FIELDS,
    instances_in,
    read_instances,
    row_lists_in,
)
from tensorferry.interop.plain.values import Caster, Inputs
from tensorferry.protocol.triton import KSERVE_HEADER
from tensorferry.runner.core import Runner
from tensorferry.wire.decoder import decode
from tensorferry.wire.trees import Path
from tensorferry.worker.bodies.numpy_files import read_named_arrays, write_arrays
from tensorferry.worker.bodies.tables import read_table
from tensorferry.worker.bodies.translation import JSON_HEADERS, FrontendExchange, Translation

if TYPE_CHECKING:
    from tensorferry.worker.bodies.triton import TritonRoutes

_WRITERS: dict[str, Callable[[Any], Translation]] = {
    JSON: lambda output: (replies.write_json(output), JSON_HEADERS),
    CSV: lambda output: (replies.write_csv(output), {"content-type": CSV}),
    replies.NPY: write_arrays,
    replies.NPZ: write_arrays,
}


class PlainRoutes:
    """`headers` have lower-case names."""

    def __init__(
        self, runner: Runner, envelope: str | None, triton: Callable[[], TritonRoutes]
    ) -> None:
        self._runner = runner
        self._envelope = envelope
        self._triton = triton

    def read(
        self, exchange: FrontendExchange, body: bytes, media_type: str, headers: Mapping[str, str]
    ) -> None:
        exchange.request_size = len(body)
        body = bytes(body)
        inputs = self._inputs
        document = bodies.document_in(body, media_type, inputs)
        has_instances = isinstance(document, dict) and "instances" in document
        is_kserves = headers.get(KSERVE_HEADER) == "v1" and "instances" not in inputs
        if has_instances and (is_kserves or self._envelope in ("json", "kserve")):
            outputs_of = self._split(exchange, instances_in(document))
            exchange.translate = lambda outputs: _write_predictions(outputs_of(outputs))
        elif not bodies.is_tritons(document, inputs):
            if media_type == replies.NPZ:
                exchange.request.value = read_named_arrays(body, inputs)
            elif document is bodies.NOT_JSON:
                exchange.request.value = bodies.read_file(body, media_type, inputs)
            else:
                exchange.request.value = Caster(inputs).request(document)
            self.choose_reply(exchange, headers)
        elif self._envelope == "kservev2":
            self._triton().read_kserve(exchange, document, headers, self._split)
        else:
            self._triton().read(exchange, document, headers)

    def read_form(
        self,
        exchange: FrontendExchange,
        fields: Mapping[str, Sequence[bytes]],
        media_type: str,
        headers: Mapping[str, str],
    ) -> None:
        inputs = self._inputs
        form = {
            name: list(map(bytes, parts))
            for name, parts in fields.items()
            if name != "model_name" or name in inputs  # /invocations adds this field from its URL
        }
        if len(form) == 1:
            [(name, parts)] = form.items()
            if name in BODY_FIELDS and name not in inputs and len(parts) == 1:
                self.read(exchange, parts[0], "text/plain", headers)
                return
        # If the body was not really a form, the frontend has split it at each & and =, and the
        # original cannot be rebuilt.
        if not form or (media_type == URL_ENCODED and not all(name in inputs for name in form)):
            raise bodies.lost_body(list(form))
        exchange.request_size = sum(len(part) for parts in form.values() for part in parts)
        exchange.request.value = bodies.read_form(form, inputs)
        self.choose_reply(exchange, headers)

    def choose_reply(
        self, exchange: FrontendExchange, headers: Mapping[str, str], json_by_default: bool = True
    ) -> None:
        default = JSON if json_by_default else BINARY
        if writer := _WRITERS.get(replies.preferred_type(headers.get("accept", ""), default)):
            exchange.translate = writer
            exchange.size_advice = f", or {replies.ASK_FOR_BINARY}"

    def _split(self, exchange: FrontendExchange, documents: Any) -> Callable[[Any], list[Any]]:
        """Split the call into instances. The returned function turns outputs into predictions."""
        instances = read_instances(documents, self._inputs)
        specs = self._runner.signature.outputs
        exchange.split_into_instances([instance.value for instance in instances], self._runner)
        lists = self._row_lists
        return lambda outputs: [i.prediction(o, specs, lists) for i, o in zip(instances, outputs)]

    @functools.cached_property
    def _row_lists(self) -> set[Path]:
        first = self._inputs.first().example
        has_rows = isinstance(first, list) or getattr(first, "ndim", 0) > 0
        return row_lists_in(self._runner.first_outputs, len(first) if has_rows else 0)

    @functools.cached_property
    def _inputs(self) -> Inputs:
        example: dict[str, Any] = {}
        for message in self._runner.examples.values():
            example = self._runner.intake.inputs_of(decode(message, copy=False)) | example
        signature = self._runner.signature
        # If no example has an input, only the model's annotations and defaults show that a form's
        # 1.10 is meant as a string.
        kinds = {} if "prepare" in self._runner.own_hooks else self._runner.records.plain_kinds
        specs = {
            name: replace(spec, dtype=spec.dtype or kinds.get(name))
            for name, spec in signature.inputs.items()
        }
        return Inputs(replace(signature, inputs=specs), example, read_table, read_npy)


def _write_predictions(predictions: list[Any]) -> Translation:
    advice = "send fewer instances, or a tensorferry message"
    return replies.write_json({"predictions": predictions}, advice), JSON_HEADERS
