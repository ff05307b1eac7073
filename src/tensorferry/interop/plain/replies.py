"""A reply as text: JSON that any parser reads, and JavaScript without loss, or CSV."""

from __future__ import annotations

import base64
import csv
import io
import json
import math
import re
from typing import Any

import numpy as np
import torch

from tensorferry.errors import InvalidInput, TooLarge
from tensorferry.interop.arrays import count_lists, flatten
from tensorferry.interop.casts import EXACT_BELOW
from tensorferry.interop.fields import BINARY, CSV, JSON
from tensorferry.interop.json_text import MAX_JSON_VALUES, dump_json, json_keys
from tensorferry.interop.plain.values import BASE64

NPY = "application/x-npy"
NPZ = "application/x-npz"
ASK_FOR_BINARY = f"ask for the binary reply, with -H 'Accept: {BINARY}'"

_QUALITY = re.compile(r";q=([01]?\.[0-9]+|[01])")


def preferred_type(accept: str, default: str) -> str:
    """Read an Accept header. If it ranks the formats equally, as most do, use the default."""
    qualities = {}
    for entry in accept.lower().replace(" ", "").split(","):
        quality = _QUALITY.search(entry)
        qualities[entry.partition(";")[0]] = float(quality[1]) if quality else 1.0
    others = qualities.get("application/*", qualities.get("*/*", 0.0))
    offered = {kind: qualities.get(kind, others) for kind in (default, JSON, BINARY)}
    # These cannot hold every value, so a caller gets one only by naming it.
    offered |= {kind: qualities.get(kind, 0.0) for kind in (NPY, NPZ, CSV)}
    return max(offered, key=offered.__getitem__)


def write_json(value: Any, advice: str = ASK_FOR_BINARY) -> bytes:
    """Raises `TooLarge`, or `InvalidInput` for what JSON cannot hold. Both end in `advice`."""
    return dump_json(_Writer(advice).plain(value), allow_nan=False)


def write_csv(value: Any) -> bytes:
    """A line for each row of the batch, and no header."""
    advice = f"ask for JSON, or {ASK_FOR_BINARY}"
    shape, cells = flatten(_Writer(advice).plain(value))
    is_table = len(shape) <= 2 and not any(isinstance(cell, (dict, list)) for cell in cells)
    if isinstance(value, tuple) or not is_table:
        raise InvalidInput(f"CSV holds one output of up to two axes, unlike this reply; {advice}")
    width = shape[1] if len(shape) == 2 else 1
    rows = (cells[row * width : (row + 1) * width] for row in range(shape[0] if shape else 1))
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    try:
        return text.getvalue().encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"the reply has text that UTF-8 cannot hold; {advice}") from None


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
