"""A model's output: its containers, and which parts of it go into the reply."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch

from tensorferry.errors import InvalidInput, quoted
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.tensors import is_array, is_tensor, own_copy
from tensorferry.wire.trees import walk


def sendable(output: Any, wanted: list[str] | None) -> Any:
    """The whole output, or a dict of the parts that the caller named."""
    if not isinstance(output, torch.Tensor):
        output = plain(output)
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


def plain(output: Any) -> Any:
    """Convert containers to plain dicts, lists and tuples, and drop Hugging Face's KV cache."""
    parts = parts_of(output)
    if parts is None:
        return None if is_cache(output) else output
    if isinstance(output, (list, tuple)):
        return (list if isinstance(output, list) else tuple)(map(plain, output))
    return {key: plain(part) for key, part in parts.items()}


def parts_of(output: Any) -> dict[Any, Any] | None:
    """A container's items by key, index or field. None for anything else."""
    if isinstance(output, (list, tuple)):
        return dict(enumerate(output))
    if isinstance(output, Mapping):
        return {key: part for key, part in output.items() if not is_cache(part)}
    if dataclasses.is_dataclass(type(output)):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return None


def rebuilt(original: Any, parts: dict[Any, Any]) -> Any:
    """Put `parts` in a container of the original's type, as `finish` may use its attributes."""
    if isinstance(original, Mapping):
        return type(original)(**parts) if dataclasses.is_dataclass(original) else parts
    if hasattr(original, "_make"):
        return original._make(parts.values())
    if isinstance(original, (list, tuple)):
        return type(original)(list(parts.values()))
    duplicate = copy.copy(original)  # the constructor would run __post_init__ a second time
    for name, part in parts.items():
        object.__setattr__(duplicate, name, part)  # works on a frozen dataclass too
    return duplicate


def mapped(output: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each leaf, keeping the containers' types."""
    parts = parts_of(output)
    if parts is None:
        return change(output)
    return rebuilt(output, {key: mapped(part, change) for key, part in parts.items()})


def copied(output: Any) -> Any:
    """The output in plain containers, sharing no memory with the model."""
    return mapped(plain(output), lambda leaf: own_copy(leaf) if is_array(leaf) else leaf)


def is_cache(item: object) -> bool:
    return any(
        kind.__name__.endswith("Cache") and kind.__module__.startswith("transformers.")
        for kind in type(item).__mro__
    )


def detached(output: Any) -> Any:
    if isinstance(output, Generator):
        return _detached_values(output)
    return mapped(output, lambda leaf: leaf.detach() if is_tensor(leaf) else leaf)


def _detached_values(values: Generator[Any, None, None]) -> Iterator[Any]:
    with contextlib.closing(values):
        yield from map(detached, values)
