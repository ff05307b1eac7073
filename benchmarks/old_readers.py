"""The client's half of the old ways: the `format` to ask for, and how to read the reply."""

import ast
import io
import json
import warnings
from collections.abc import Callable

import torch

warnings.filterwarnings("ignore", "The given buffer is not writable")

BARE = "bare bytes, no header"
READERS: dict[str, tuple[bytes, Callable[[bytes], torch.Tensor]]] = {
    "tolist + literal_eval": (b"list", lambda text: torch.tensor(ast.literal_eval(text.decode()))),
    "tolist + JSON": (b"list", lambda text: torch.tensor(json.loads(text))),
    "torch.save": (b"tensor", lambda data: torch.load(io.BytesIO(data), weights_only=True)),
    BARE: (b"bytes", lambda data: torch.frombuffer(data, dtype=torch.float32).view(1, 17, 80, 64)),
}
