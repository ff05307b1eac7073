"""A reply as JSON that any parser reads, and that JavaScript reads without loss."""

from __future__ import annotations

import base64
import json
import math
import re
from typing import Any

import numpy as np
import torch

from tensorferry.errors import InvalidInput, TooLarge
from tensorferry.interop.arrays import count_lists
from tensorferry.interop.casts import EXACT_BELOW
from tensorferry.interop.fields import BINARY, JSON
from tensorferry.interop.json_text import MAX_JSON_VALUES, dump_json, json_keys
from tensorferry.interop.plain.values import BASE64

ASK_FOR_BINARY = f"ask for the binary reply, with -H 'Accept: {BINARY}'"

_QUALITY = re.compile(r";q=([01]?\.[0-9]+|[01])")


def prefers_json(accept: str, *, default: bool) -> bool:
    """Read an Accept header. If it ranks JSON and binary equally, as most do, use the default."""
    qualities = {}
    for entry in accept.lower().replace(" ", "").split(","):
        quality = _QUALITY.search(entry)
        qualities[entry.partition(";")[0]] = float(quality[1]) if quality else 1.0
    others = qualities.get("application/*", qualities.get("*/*", 0.0))
    as_json = qualities.get(JSON, others)
    as_binary = qualities.get(BINARY, others)
    return default if as_json == as_binary else as_json > as_binary


def write_json(value: Any, advice: str = ASK_FOR_BINARY) -> bytes:
    """Raises `TooLarge`, or `InvalidInput` for what JSON cannot hold. Both end in `advice`."""
    return dump_json(_Writer(advice).plain(value), allow_nan=False)


class _Writer:
    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._values = 0

    def plain(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._lists(value)
        if isinstance(value, dict):
            if (keys := json_keys(value)) is None:
                raise InvalidInput(f"two of the reply's keys are the same in JSON; {self._advice}")
            return dict(zip(keys, map(self.plain, value.values())))
        if isinstance(value, (list, tuple)):
            return [self.plain(item) for item in value]
        if isinstance(value, bytes):
            return {BASE64: base64.b64encode(value).decode()}
        return _scalar(value)

    def _lists(self, tensor: torch.Tensor) -> Any:
        self._values += max(tensor.numel(), count_lists(tensor.shape))
        if self._values > MAX_JSON_VALUES:
            raise TooLarge(
                f"expected at most {MAX_JSON_VALUES:,} values in a JSON reply, got "
                f"{self._values:,} or more; {self._advice}"
            )
        if tensor.is_complex():
            raise InvalidInput(f"JSON has no complex numbers; {self._advice}")
        is_float = tensor.is_floating_point()
        array = (tensor.double() if is_float else tensor).numpy().reshape(-1)
        fits = np.isfinite(array) if is_float else np.abs(array.astype(np.float64)) < EXACT_BELOW
        if not fits.all():
            array = array.astype(object)
            array[~fits] = [_scalar(number) for number in array[~fits]]
        return array.reshape(tensor.shape).tolist()


def _scalar(value: Any) -> Any:
    """A number that JSON or JavaScript cannot hold becomes a string."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return str(value) if isinstance(value, int) and abs(value) >= EXACT_BELOW else value
