import contextlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import torch

import tensorferry
from tensorferry.client.grpc import envelope
from tests.following.handler import WAIT
from tests.native.helpers import described
from tests.served.helpers import eventually, http, key_of


def serve_with(variables, *archives, **options):
    own = {name: text for name, text in os.environ.items() if not name.startswith("OTEL_")}
    with mock.patch.dict(os.environ, {**own, **variables}, clear=True):
        return tensorferry.serve(*archives, engine="native", workers=1, **options)


def request(action=0, number=0):
    return torch.tensor([[action, number]], dtype=torch.float32)


def post(server, body, model="named", key=None, **headers):
    """(status, headers, body)"""
    headers = {name.replace("_", "-"): text for name, text in headers.items()}
    body = body if isinstance(body, bytes) else tensorferry.encode(body)
    url = f"{server.http_address}/predictions/{model}"
    return http(url, key or key_of(server), bytes(body), **headers)


def by_grpc(server, value, model="named", key=None, **metadata):
    """The call, which has its code and its trailers."""
    metadata = {name.replace("_", "-"): text for name, text in metadata.items()}
    metadata["authorization"] = f"Bearer {key or key_of(server)}"
    body = envelope.request_of_fields(model, "", {"data": bytes(tensorferry.encode(value))})
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        predictions = channel.unary_unary(f"{envelope.SERVICE}/Predictions")
        call = predictions.future(body, metadata=list(metadata.items()), timeout=60)
        call.exception()
        return call


def records(server):
    return [json.loads(line) for line in server.log().splitlines()]


def logged(server, request_id):
    """A call's one line."""
    [line] = eventually(lambda: [r for r in records(server) if r.get("request_id") == request_id])
    return line


@contextlib.contextmanager
def held(server, gate, model="named"):
    """Keeps the worker in a call. Gives a function that makes calls, and waits until they queue."""
    gate.unlink(missing_ok=True)
    with ThreadPoolExecutor(8) as pool:

        def queue(*calls):
            futures = [pool.submit(call) for call in calls]
            assert eventually(lambda: waiting() == len(calls))
            return futures

        def waiting():
            return described(server, model)["jobQueueStatus"]["pendingRequests"]

        pool.submit(post, server, request(WAIT) if model == "named" else b"wait", model)
        try:
            assert eventually(gate.with_suffix(".reached").exists)
            yield queue
        finally:
            gate.touch()
    gate.with_suffix(".reached").unlink()
