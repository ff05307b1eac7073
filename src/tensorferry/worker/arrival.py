"""Keeps TorchServe's `Service` from dropping fields, and from mixing probes into a batch."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Callable, Iterable
from typing import Any

from ts.protocol.otf_message_handler import create_predict_response
from ts.service import Service

Batch = list[dict[str, Any]]

_MAX_HEADER_BYTES = 4096
_START = struct.Struct("!ii")  # of a response: its status, and the length of its message
_END_BYTES = 4  # of the mark after a response's last reply


class Repeated(list[Any]):
    """The values of a form's field that was given more than once."""


def keep_fields_as_sent(service: Service) -> None:
    """Stop the worker from parsing JSON without limits, and from dropping repeated form fields."""
    os.environ["TS_DECODE_INPUT_REQUEST"] = "false"
    predict = service.predict

    def predict_with_repeats(batch: Batch) -> Any:
        for request in batch:
            fields = request["parameters"]
            values = by_name((field["name"], field["value"]) for field in fields)
            for field in fields:
                field["value"] = values[field["name"]]
        return predict(batch)

    service.predict = predict_with_repeats


def by_name(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Each field's value, or its `Repeated` values."""
    values: dict[str, Repeated] = {}
    for name, value in fields:
        values.setdefault(name, Repeated()).append(value)
    return {name: each if len(each) > 1 else each[0] for name, each in values.items()}


def keep_probes_apart(service: Service, is_ours: Callable[[], bool]) -> None:
    """`is_ours` says whether the handler is a TensorHandler.

    A probe asks whether the handler is ready, or for its signature. A handler with formats of its
    own raises on it, which would fail every request in the same batch.
    """
    predict = service.predict
    handler = f"the handler of model {json.dumps(service.context.model_name)}"

    def answer(probes: Batch) -> Any:
        if not is_ours():
            return _errors(probes, "InvalidInput", f"{handler} is not a TensorHandler")
        response = predict(probes)
        if response and _START.unpack_from(response)[0] != 200:
            why = f"{handler} failed on a probe; the cause is in the server's log"
            return _errors(probes, "InferenceError", why)
        return response

    def predict_apart(batch: Batch) -> Any:
        probes = list(filter(_is_probe, batch))
        if not probes:
            return predict(batch)
        if len(probes) == len(batch):
            return answer(probes)
        response = predict([request for request in batch if request not in probes])
        return _joined(response, answer(probes))

    service.predict = predict_apart


def _errors(batch: Batch, code: str, text: str) -> Any:
    ids = {index: request["requestId"].decode() for index, request in enumerate(batch)}
    return create_predict_response([{"error": text, "code": code}] * len(ids), ids, "", 200)


def _joined(first: Any, second: Any) -> Any:
    """One response with the replies of both, and the status of the first."""
    if first is None:  # of a model that spans several processes, only one responds
        return None
    _, message_bytes = _START.unpack_from(second)
    return first[:-_END_BYTES] + second[_START.size + message_bytes :]


def _is_probe(request: dict[str, Any]) -> bool:
    """Whether its field `data` is a message with the call option `ask`."""
    data = next((each["value"] for each in request["parameters"] if each["name"] == "data"), None)
    if not isinstance(data, (bytes, bytearray)):
        return False
    size = int.from_bytes(data[:8], "little")
    # Every call passes through here, so search before parsing.
    if size > _MAX_HEADER_BYTES or rb"\"ask\"" not in data[8 : 8 + size]:
        return False
    try:
        metadata = json.loads(data[8 : 8 + size])["__metadata__"]
        return "ask" in json.loads(metadata["tensorferry"])["call"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
