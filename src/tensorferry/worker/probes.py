"""Keeps a client's probes out of other callers' batches.

A probe asks whether the handler is ready, or for its signature. A handler with formats of its own
raises on it, which fails every request in the same batch.

`serve` copies this file into TorchServe's workers. It must not import tensorferry, as an archive
carries a copy of its own.
"""

from __future__ import annotations

import json
import struct
import sys
from collections.abc import Callable
from typing import Any

from ts.protocol.otf_message_handler import create_predict_response

Batch = list[dict[str, Any]]

# The modules that define TensorHandler: in this release, and in an archive of 0.1.
_HANDLER_MODULES = "tensorferry.worker.handler", "tensorferry.handler.base"
_MAX_HEADER_BYTES = 4096
_START = struct.Struct("!ii")  # of a response: its status, and the length of its message
_END_BYTES = 4  # of the mark after a response's last reply


def _has_imported_ours() -> bool:
    return any(module in sys.modules for module in _HANDLER_MODULES)


def intercept(service: Any, is_ours: Callable[[], bool] = _has_imported_ours) -> None:
    """`service` is TorchServe's wrapper around the handler. `is_ours`: it is a TensorHandler."""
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
