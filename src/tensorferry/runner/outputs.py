"""Which parts of a model's output go into the reply."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorferry.errors import InvalidInput, quoted
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.trees import child_path


def sendable(output: Any, wanted: list[str] | None) -> Any:
    """The whole output, or a dict of the parts that the caller named."""
    if not isinstance(output, torch.Tensor):
        output = without_caches(output)
    if wanted is None:
        return output
    parts: dict[str, Any] = {}
    for path, part in _parts(output, None):
        parts.setdefault(path, part)
    if not isinstance(output, Mapping | tuple):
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


def _parts(value: Any, path: str | None) -> Iterator[tuple[str, Any]]:
    """Every part by its path, outer ones first."""
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        children = [(child_path(path, key), item) for key, item in items]
        yield from children
        for child, item in children:
            yield from _parts(item, child)
