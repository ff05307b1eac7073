"""Which parts of a model's output go into the reply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tensorferry.errors import InvalidInput, quoted
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.trees import walk


def sendable(output: Any, wanted: list[str] | None) -> Any:
    """The whole output, or a dict of the parts that the caller named."""
    if not isinstance(output, torch.Tensor):
        output = without_caches(output)
    if wanted is None:
        return output
    parts: dict[str, Any] = {}
    # Two parts can have one name, as "a.b" and "b" inside "a" do. The outer one gets it.
    for path, part in sorted(walk(output), key=lambda found: len(found[0]))[1:]:
        parts.setdefault(".".join(map(str, path)), part)
    if not isinstance(output, (Mapping, tuple)):
        parts[BARE_NAME] = output
    if unknown := [name for name in wanted if name not in parts]:
        raise InvalidInput(
            f"no output is named {quoted(', '.join(unknown), 300)}; "
            f"this model gives {quoted(', '.join(parts), 1000)}"
        )
    return {name: parts[name] for name in wanted}


def without_caches(output: Any) -> Any:
    """Hugging Face models return their key-value cache, which is state rather than an answer."""
    if isinstance(output, Mapping):
        return {key: without_caches(item) for key, item in output.items() if not is_cache(item)}
    if isinstance(output, tuple):
        return tuple(None if is_cache(item) else without_caches(item) for item in output)
    return output


def is_cache(item: object) -> bool:
    return any(
        kind.__name__.endswith("Cache") and kind.__module__.startswith("transformers.")
        for kind in type(item).__mro__
    )
