"""The soak's requests. Each is made from its number, and its outcome is checked against that."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

import tensorferry
from benchmarks.soak.fleet import CHANGING, STEADY

_T = TypeVar("_T")

HTTP = "HTTP"
STREAM_VALUES = 3
# Most ways do not retry, as a retry would hide a call that the server has dropped.
CLIENTS: dict[str, dict[str, Any]] = {
    "direct with retries": {"retries": 8},
    "direct, shared memory": {"retries": 0, "direct": True, "shared_memory": True},
    "direct, TCP": {"retries": 0, "direct": True, "shared_memory": False},
    "gRPC with retries": {"retries": 8, "direct": False},
    "gRPC": {"retries": 0, "direct": False, "shared_memory": False},
}

# Each choice's share of the calls.
_WAYS = dict(zip([*CLIENTS, HTTP], [25, 32, 33, 2, 3, 5], strict=True))
_KINDS = {"plain": 96.5, "stream": 1.5, "raise": 0.5, "mistyped": 1, "cancel": 0.3, "abandon": 0.2}
_SIZES = {  # the request's elements, and how many times over the reply holds them
    (4, 1): 93,
    (2000, 1): 5,
    (50_000, 1): 1.5,
    (1, 500_000): 0.3,
    (500_000, 1): 0.2,
    (700_000, 6): 0.02,
}
# Buffers are kept by size, and pools that fill slowly would look like a leak. So large sizes vary
# little, and in the first calls all sizes are equally common.
_EVEN_CALLS = 500
_MAX_EXTRA_ELEMENTS = 2000


class Request(NamedTuple):
    """Its caller gives up on a `cancel` at once, and on an `abandon` after some of its values."""

    number: int
    way: str
    model: str
    kind: str
    value: dict[str, Any]

    @classmethod
    def numbered(cls, number: int) -> Request:
        dice = random.Random(number)
        way = _draw(dice, _WAYS)
        kind = _draw(dice, _KINDS)
        length, times = dice.choice(list(_SIZES)) if number < _EVEN_CALLS else _draw(dice, _SIZES)
        if way == HTTP and kind in ("stream", "abandon"):
            kind = "plain"
        length += dice.randrange(min(length, _MAX_EXTRA_ELEMENTS))
        x = np.arange(number, number + length, dtype=np.int32)
        value = {
            "x": x.astype(np.float32) if kind == "mistyped" else x,
            "times": STREAM_VALUES if kind == "stream" else times,
            "action": kind,
        }
        return cls(number, way, dice.choice([STEADY, CHANGING]), kind, value)

    @property
    def is_stream(self) -> bool:
        return self.kind in ("stream", "abandon")

    def judge(self, values: list[Any], error: Exception | None) -> str:
        """What became of it, given the values that came and the error that ended it."""
        if not all(self._is_right(step, value) for step, value in enumerate(values)):
            return "wrong"
        if isinstance(error, tensorferry.Timeout):
            return "cancelled" if self.kind == "cancel" else "hung"
        if isinstance(error, tensorferry.Unavailable):
            return "lost"
        if self.kind == "raise":
            return _refusal(error, tensorferry.InferenceError, f"request {self.number} asked")
        if self.kind == "mistyped":
            return _refusal(
                error, tensorferry.InvalidInput, f"got float32 [{len(self.value['x'])}]"
            )
        if error or len(values) != (STREAM_VALUES if self.is_stream else 1):
            return "wrong"
        return "cancelled" if self.kind == "abandon" else "answered"

    def _is_right(self, step: int, value: Any) -> bool:
        x = self.value["x"]
        expected = x + step if self.is_stream else np.tile(x + 1, self.value["times"])
        return np.array_equal(value.numpy(), expected)


def _refusal(error: Exception | None, kind: type[Exception], text: str) -> str:
    return "refused" if type(error) is kind and text in str(error) else "wrong"


def _draw(dice: random.Random, shares: Mapping[_T, float]) -> _T:
    return dice.choices(list(shares), list(shares.values()))[0]
