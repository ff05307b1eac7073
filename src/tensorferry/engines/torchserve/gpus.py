"""Lets TorchServe start with any CUDA_VISIBLE_DEVICES that CUDA itself accepts.

The frontend only counts that list, but fails on an entry that is not a number, such as the UUIDs
that schedulers set. So the frontend gets 0,1,... instead, and each worker restores the names.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

from tensorferry.engines.torchserve.worker_hook import NAMES, VISIBLE

_DEVICE = re.compile(r"[0-9]+|(GPU|MIG)-.+")


def are_hidden(environment: Mapping[str, str]) -> bool:
    """Whether no GPU is visible. The frontend would read -1 as one GPU, and "" as all of them."""
    return _visible(environment) == []


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment variables to override for the frontend."""
    names = _visible(environment)
    if names is None:
        return {}
    if all(map(str.isdecimal, names)):
        return {VISIBLE: ",".join(names)}
    return {VISIBLE: ",".join(map(str, range(len(names)))), NAMES: ",".join(names)}


def _visible(environment: Mapping[str, str]) -> list[str] | None:
    """CUDA reads the list up to the first entry that names no device."""
    if VISIBLE not in environment:
        return None
    entries = map(str.strip, environment[VISIBLE].split(","))
    return list(itertools.takewhile(_DEVICE.fullmatch, entries))
