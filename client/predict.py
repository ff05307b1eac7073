"""Sends an image to a model and prints what comes back: predict.py [MODEL [ADDRESS [KEY_FILE]]]."""

import sys

import torch

import tensorferry

model = sys.argv[1] if len(sys.argv) > 1 else "pose"
address = sys.argv[2] if len(sys.argv) > 2 else "localhost:7070"
key_file = sys.argv[3] if len(sys.argv) > 3 else None

image = torch.rand(1, 3, 320, 256)
try:
    # With no key file, the client finds the key of your own server on this host.
    # direct=False keeps every call on TorchServe's own Predictions RPC.
    with tensorferry.Client(address, key_file=key_file, direct=False) as client:
        client.wait_ready(model, timeout=60)
        heatmaps = client.predict(model, image)
except tensorferry.Error as error:
    sys.exit(f"{type(error).__name__}: {error}")

print(f"sent {image.dtype} {list(image.shape)}, got {heatmaps.dtype} {list(heatmaps.shape)}")
