"""The soak's calls. Each is made from its number, and checked against that."""

from __future__ import annotations

import random
from typing import Any, NamedTuple

import numpy as np

import tensorferry

MODEL = "soak"

# The request's elements, how many times over the reply holds them, and the share of calls.
_SIZES = [
    (4, 1, 60),
    (2000, 1, 20),
    (50_000, 1, 12),
    (4, 90_000, 2),
    (500_000, 1, 2),
    (700_000, 3, 0.3),
]


class Request(NamedTuple):
    number: int
    kind: str  # plain, stream, raise or mistyped
    value: dict[str, Any]

    @classmethod
    def numbered(cls, number: int) -> Request:
        dice = random.Random(number)
        [kind] = dice.choices(["plain", "stream", "raise", "mistyped"], [92, 3, 2.5, 2.5])
        [(length, times, _)] = dice.choices(_SIZES, [share for *_, share in _SIZES])
        x = np.arange(number, number + length + dice.randrange(length), dtype=np.int32)
        value = {
            "x": x.astype(np.float32) if kind == "mistyped" else x,
            "times": 3 if kind == "stream" else times,
            "action": kind,
        }
        return cls(number, kind, value)

    def judge(self, outcome: Any) -> str:
        """What became of it, given its result, a stream's list of them, or its error."""
        x = self.value["x"]
        if isinstance(outcome, tensorferry.Timeout):
            return "hung"
        if isinstance(outcome, tensorferry.Unavailable):
            return "lost"
        if self.kind == "raise":
            is_own = f"request {self.number} asked" in str(outcome)
            if type(outcome) is not tensorferry.InferenceError or not is_own:
                return "wrong"
            # An error's id tells which way its call went.
            return (
                "refused directly" if str(outcome.request_id).startswith("direct-") else "refused"
            )
        if self.kind == "mistyped":
            is_own = f"got float32 [{len(x)}]" in str(outcome)
            return "refused" if type(outcome) is tensorferry.InvalidInput and is_own else "wrong"
        if isinstance(outcome, tensorferry.Error):
            return "wrong"
        if self.kind == "stream":
            is_right = len(outcome) == 3 and self.starts_right(outcome)
        else:
            is_right = np.array_equal(outcome.numpy(), np.tile(x + 1, self.value["times"]))
        return "answered" if is_right else "wrong"

    def starts_right(self, values: list[Any]) -> bool:
        return all(np.array_equal(v.numpy(), self.value["x"] + i) for i, v in enumerate(values))

    def judge_stream(self, values: list[Any], error: tensorferry.Error | None) -> str:
        """A stream whose worker dies after its first value is not tried again, by design."""
        if values and isinstance(error, tensorferry.Unavailable):
            return "stream cut off" if self.starts_right(values) else "wrong"
        return self.judge(error or values)


def call(client: tensorferry.Client, request: Request) -> str:
    values: list[Any] = []
    try:
        if request.kind != "stream":
            return request.judge(client.predict(MODEL, request.value))
        values.extend(client.stream(MODEL, request.value))
    except tensorferry.Error as error:
        return request.judge_stream(values, error)
    return request.judge_stream(values, None)


async def call_async(client: tensorferry.AsyncClient, request: Request) -> str:
    values: list[Any] = []
    try:
        if request.kind != "stream":
            return request.judge(await client.predict(MODEL, request.value))
        async for value in client.stream(MODEL, request.value):
            values.append(value)
    except tensorferry.Error as error:
        return request.judge_stream(values, error)
    return request.judge_stream(values, None)
