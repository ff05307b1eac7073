"""TorchServe's floor: bare bytes, no checks. Four ask for that many floats; others are echoed."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np


@functools.cache
def ramp(count: int) -> bytes:
    return np.arange(count, dtype=np.float32).tobytes()


def handle(data: list[dict[str, bytearray]] | None, context: Any) -> list[bytes | bytearray]:
    bodies = [request["data"] for request in data or []]
    return [ramp(int.from_bytes(body, "little")) if len(body) == 4 else body for body in bodies]
