"""What every server answers when no model runs."""

import functools
from typing import Any

import numpy as np


@functools.cache
def ramp(count: int) -> bytes:
    return np.arange(count, dtype=np.float32).tobytes()


def answer(body: Any) -> Any:
    """Four bytes ask for that many floats; anything else is echoed."""
    return ramp(int.from_bytes(body, "little")) if len(body) == 4 else body
