"""The `tensorferry:` section of a model's YAML config."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorferry.errors import Error, quoted, suggestion
from tensorferry.protocol.link import MAX_STREAMS
from tensorferry.wire.signature import Spec, specs_from_plain

SECTION = "tensorferry"
SHARED = "shared"  # as the setting `state`: all callers of a worker share the model's state

_TYPES: dict[str, type | tuple[type, ...]] = {
    "inputs": dict,
    "method": str,
    "kwargs": dict,
    "dtype": str,
    "compile": (bool, dict),
    "batching": str,
    "pad": dict,
    "model_class": str,
    "init": dict,
    "gradients": bool,
    "weights_key": str,
    "example_columns": list,
    "state": (str, dict),
    "streams": int,
    "uses": list,
}
_EXPECTED: dict[object, str] = {str: "a name", bool: "true or false", list: "a list"}
_CHOICES = {"dtype": ("float16", "bfloat16", "float32"), "batching": ("auto", "always", "never")}


@dataclass(frozen=True)
class Settings:
    inputs: Mapping[str, Spec] | None = None
    method: str | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dtype: torch.dtype | None = None
    compile: Mapping[str, Any] | None = None  # torch.compile's arguments
    batching: str = "auto"
    pad: Mapping[str, float] = field(default_factory=dict)
    model_class: str | None = None
    init: Mapping[str, Any] = field(default_factory=dict)
    gradients: bool = False
    weights_key: str | None = None  # where in a checkpoint the weights are
    example_columns: tuple[str, ...] | None = None  # of the first input; pack sets it from a header
    # SHARED, or the output for each input. Left out of the text that stored verdicts depend on.
    state: str | Mapping[str, str] | None = field(default=None, repr=False)
    streams: int = field(default=8, repr=False)  # the most that a worker steps in turn
    uses: Sequence[str] = field(default=(), repr=False)  # the models that the handler calls

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | None) -> Settings:
        config = config or {}
        section = config.get(SECTION) or {}
        if not isinstance(section, dict):
            raise Error(f"expected settings under {SECTION}:, got {quoted(section)}")
        given = {key: value for key, value in section.items() if value is not None}
        for key, value in given.items():
            _check(key, value)

        compiling = given.get("compile", _stock_compile_options(config.get("pt2")))
        given["compile"] = {} if compiling is True else None if compiling is False else compiling
        if "dtype" in given:
            given["dtype"] = getattr(torch, given["dtype"])
        if "inputs" in given:
            try:
                given["inputs"] = specs_from_plain(given["inputs"])
            except (ValueError, TypeError, AttributeError) as error:
                raise Error(f'setting "inputs": {error}') from None
        if "example_columns" in given:
            try:
                given["example_columns"] = Spec(columns=given["example_columns"]).columns
            except ValueError as error:
                raise Error(f'setting "example_columns": {error}') from None
        if isinstance(given.get("state"), dict):  # a tuple's items are named by their index
            given["state"] = {str(name): str(output) for name, output in given["state"].items()}
        return cls(**given)


def _check(key: str, value: object) -> None:
    if key not in _TYPES:
        raise Error(
            f"there is no setting {quoted(key)}{suggestion(key, _TYPES)}; "
            f"the settings are {', '.join(_TYPES)}"
        )
    if key in _CHOICES and value not in _CHOICES[key]:
        expected = f"one of {', '.join(_CHOICES[key])}"
    elif key == "state" and value != SHARED and not _is_links(value):
        expected = f'{SHARED}, or the output that feeds each input, as in {{"h": "next"}}'
    elif key == "streams" and not (type(value) is int and 1 <= value <= MAX_STREAMS):
        expected = f"a number from 1 to {MAX_STREAMS}"
    elif key == "uses" and not (isinstance(value, list) and all(type(n) is str for n in value)):
        expected = "a list of models' names"
    elif not isinstance(value, _TYPES[key]):
        expected = _EXPECTED.get(_TYPES[key], "a mapping")
    elif key == "pad" and not all(isinstance(n, (int, float)) for n in value.values()):  # type: ignore[attr-defined]
        expected = "a number to pad each input with"
    else:
        return
    raise Error(f"setting {quoted(key)}: expected {expected}, got {quoted(value)}")


def _is_links(state: object) -> bool:
    outputs = state.values() if isinstance(state, dict) else ()
    return bool(outputs) and all(type(output) in (str, int) for output in outputs)


def _stock_compile_options(pt2: Any) -> dict[str, Any] | bool:
    """Read torch.compile's arguments from TorchServe's `pt2:` section, in any of its 3 formats."""
    if isinstance(pt2, str):
        return {"backend": pt2}
    if not isinstance(pt2, dict) or ("export" in pt2 and "compile" not in pt2):
        return False
    options = dict(pt2.get("compile", pt2))
    return options if options.pop("enable", True) else False
