"""Knows nothing of tensorferry, and keeps each request's data under its id, as many handlers do."""

import time
from pathlib import Path

from ts.utils.util import PredictionException


def handle(data, context):
    if data is None:
        return None
    by_id = {
        context.get_request_id(i): bytes(row.get("body", row.get("data")))
        for i, row in enumerate(data)
    }
    if b"wait" in by_id.values():
        gate = Path(context.model_yaml_config["gate"])
        gate.with_suffix(".reached").touch()
        while not gate.exists():
            time.sleep(0.01)
    for body in by_id.values():
        if body == b"raise":
            raise ValueError("no luck")
        if body.isdigit():
            raise PredictionException("refused", int(body))
    if b"teapot" in by_id.values():
        context.set_response_status(418, "", 0)
    return [name.encode() + b" " + by_id[name] for name in context.request_ids.values()]
