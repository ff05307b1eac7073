"""Checks the served pose network against itself in process, and times the old ways beside ours."""

import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import grpc
import torch

import tensorferry
from benchmarks.old_readers import BARE, READERS
from benchmarks.timing import seconds
from demo.pose import network
from tensorferry.client.grpc import envelope

WARMUP_CALLS = 300


def report(name: str, call: Callable[[], torch.Tensor], size: int, calls: int) -> None:
    torch.testing.assert_close(call(), expected)
    median = statistics.median(seconds(call) for _ in range(calls))
    print(f"  {name:<28}{median * 1e3:>9.1f} ms{size:>12,} bytes")


def old_reply(form: bytes) -> bytes:
    fields = {"format": form, "image": image.numpy().tobytes()}
    request = envelope.request_of_fields("old_ways", "", fields)
    response = predictions(request, timeout=30, metadata=(("authorization", f"Bearer {key}"),))
    return bytes(envelope.prediction_in(response))


image = torch.rand(1, 3, 320, 256)
with torch.inference_mode():
    expected = network()(image)
key = json.loads(Path("key_file.json").read_text())["inference"]["key"]

with tensorferry.Client(sys.argv[1]) as client, grpc.insecure_channel(sys.argv[1]) as channel:
    predictions: "grpc.UnaryUnaryMultiCallable[bytes, bytes]" = channel.unary_unary(
        f"{envelope.SERVICE}/Predictions"
    )
    client.wait_ready("old_ways")
    heatmaps = client.predict("pose", image)
    torch.testing.assert_close(heatmaps, expected)
    difference = (heatmaps - expected).abs().max()
    print(f"\nThe answer matches the model in process (largest difference {difference:g}).")
    print("The network is untrained: its heatmaps have the real size and mean nothing.\n")

    print("A whole call, with the upload and the model, and the size of its reply:")
    for _ in range(WARMUP_CALLS):
        client.predict("pose", image)
        old_reply(b"bytes")
    for name, (form, read) in READERS.items():
        if name != BARE:
            calls = 3 if form == b"list" else 100
            report(name, lambda: read(old_reply(form)), len(old_reply(form)), calls)  # noqa: B023
    size = len(tensorferry.encode(heatmaps))
    report("tensorferry, TorchServe", lambda: client.predict("pose", image), size, 100)

with tensorferry.serve("model_store/pose.mar") as server, server.client(direct=True) as client:
    for _ in range(WARMUP_CALLS):
        client.predict("pose", image)
    report("tensorferry, native server", lambda: client.predict("pose", image), size, 100)
print("\nAll but the last ran on stock TorchServe. `make bench` times the reply alone.\n")
