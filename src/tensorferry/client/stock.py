"""What stock TorchServe cannot be sent: fields of JSON, and for some models a probe.

A probe is a request that only a TensorHandler understands. Any other handler fails on it, and
with it on every request in the same batch. The other engines keep probes from such a handler.
TorchServe does not, but its management API can tell what kind of handler a model has.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from collections.abc import Mapping

from tensorferry.client import loopback, management
from tensorferry.client.call import Call
from tensorferry.client.loopback import KEY_FILE, Endpoint, Frontend
from tensorferry.protocol.service import JSON_FIELD

NO_JSON = (
    "TorchServe cannot give a handler parsed JSON over gRPC; serve the archive on the native "
    "engine, or post the JSON over HTTP"
)

_NOT_RUN = re.compile("Worker died|has no worker")
_POLL_S = 0.1
_IDENTIFY_S = 5.0


def unparsed(fields: Mapping[str, bytes]) -> dict[str, bytes] | None:
    """With a JSON file's bytes in `data`. None if a field has to reach the handler parsed."""
    from tensorferry.protocol.arguments import Json, JsonFile  # `health` imports no NumPy

    if any(type(data) is Json for data in fields.values()):
        return None
    return {
        "data" if type(data) is JsonFile else name: data
        for name, data in fields.items()
        if name != JSON_FIELD
    }


def takes_probes(endpoint: Endpoint, call: Call) -> bool:
    """False once a worker of another kind of handler has answered in place of the probe."""
    names = [call.model, call.version] if call.version else [call.model]
    frontend = loopback.torchserve_at(endpoint)
    if frontend is None or not all(map(management.can_be_name, names)):
        return True
    try:
        if (api := _management_of(frontend, endpoint, call)) is None:
            return True
        while (verdict := _examine(api, management.path(*names), call)) is None:
            time.sleep(_POLL_S)
        return verdict
    except management.FAILURES:
        _seconds_left(call)
        return True  # the server has gone, which the probe will report


def _examine(api: management.Api, path: str, call: Call) -> bool | None:
    """None while no worker can answer."""
    found = api.request("GET", path, _seconds_left(call))
    if not found or found[0]["batchSize"] == 1:
        return True
    try:
        # This is the only request that TorchServe gives to a worker in a batch of its own.
        [described] = api.request("GET", f"{path}?customized=true", _seconds_left(call))
    except management.Refused as refusal:
        return None if _NOT_RUN.search(str(refusal)) else False
    return "tensorferry" in (described.get("customizedMetadata") or {})


def _management_of(frontend: Frontend, grpc: Endpoint, call: Call) -> management.Api | None:
    """Tries the frontend's own ports, as its settings may come from several places."""
    others = [bound for bound in frontend.listeners if not bound.takes_calls_to(grpc)]
    for uses_tls, bound in itertools.product((False, True), others):
        api = management.Api(bound, uses_tls, frontend.folder / KEY_FILE)
        timeout = min(_seconds_left(call) or _IDENTIFY_S, _IDENTIFY_S)
        with contextlib.suppress(*management.FAILURES):
            if "models" in api.request("GET", "/models?limit=1", timeout):
                return api
    return None


def _seconds_left(call: Call) -> float | None:
    """Raises if the call is over."""
    call.raise_if_cancelled()
    if (left := call.left()) <= 0:
        raise call.timed_out() from None
    return None if call.timeout is None else left
