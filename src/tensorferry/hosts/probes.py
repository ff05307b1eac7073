"""Answers a client's probes for a handler that is not a TensorHandler.

A probe asks whether the handler is ready, or for its signature. Such a handler would fail on it,
and with it on every request in the same batch.

`serve` copies this file into TorchServe's workers. It must not import tensorferry, as an archive
carries a copy of its own.
"""

from __future__ import annotations

import gc
import json
from typing import Any

from ts.protocol.otf_message_handler import create_predict_response

_MAX_HEADER_BYTES = 4096
_STATUS_BYTES = 8  # of a response's status and its empty message
_END_BYTES = 4  # of the mark after a response's last reply


def intercept(service: Any) -> None:
    """`service` is TorchServe's wrapper around a handler that has loaded."""
    if _has_tensor_handler(service.context):
        return
    predict = service.predict
    name = json.dumps(service.context.model_name)
    answer = {
        "error": f"the handler of model {name} is not a TensorHandler",
        "code": "InvalidInput",
    }

    def predict_without_probes(batch: list[dict[str, Any]]) -> Any:
        probes = [request["requestId"] for request in batch if _is_probe(request)]
        if not probes:
            return predict(batch)
        ids = {index: request_id.decode() for index, request_id in enumerate(probes)}
        answers = create_predict_response([answer] * len(ids), ids, "", 200)
        others = [request for request in batch if request["requestId"] not in probes]
        if not others:
            return answers
        response = predict(others)
        # Of a model that spans several processes, only the first responds.
        return response and response[:-_END_BYTES] + answers[_STATUS_BYTES:]

    service.predict = predict_without_probes


def _has_tensor_handler(context: Any) -> bool:
    """Looks at every object, as the handler may be behind an envelope or the user's function."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # frozen objects are not listed
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    ours = set(filter(_is_tensor_handler, set(map(type, objects))))
    return any(type(each) in ours and vars(each).get("context") is context for each in objects)


def _is_tensor_handler(kind: type) -> bool:
    return any(
        base.__name__ == "TensorHandler" and base.__module__.startswith("tensorferry")
        for base in kind.__mro__
    )


def _is_probe(request: dict[str, Any]) -> bool:
    """Whether its field `data` is a message with the call option `ask`."""
    data = next((each["value"] for each in request["parameters"] if each["name"] == "data"), None)
    if not isinstance(data, (bytes, bytearray)):
        return False
    size = int.from_bytes(data[:8], "little")
    if size > _MAX_HEADER_BYTES:
        return False
    try:
        metadata = json.loads(data[8 : 8 + size])["__metadata__"]
        return "ask" in json.loads(metadata["tensorferry"])["call"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return False
