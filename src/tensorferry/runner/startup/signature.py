"""Determines a model's inputs and outputs, from its declaration, its graph or its examples."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from tensorferry.errors import Error, listed
from tensorferry.files.mar import SIGNATURE_FILE
from tensorferry.runner import indices, outputs
from tensorferry.runner.casting import class_name
from tensorferry.runner.core import Runner
from tensorferry.runner.intake import Intake, packaging_of
from tensorferry.runner.loading import adapt, hugging_face
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.graph import GraphModel
from tensorferry.runner.loading.onnx import OnnxModel
from tensorferry.runner.startup import discovery
from tensorferry.runner.startup.embeddings import with_ranges, without_doubtful_ranges
from tensorferry.runner.state.snapshot import State
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import (
    Signature,
    Spec,
    as_arguments,
    signature_from_plain,
    signature_to_plain,
)

_NOTHING = object()
_ALL_INPUTS = "inputs_with_state"


def declared_inputs(runner: Runner) -> dict[str, Spec]:
    declared = runner.settings.inputs or runner.handler.inputs or {}
    if not isinstance(declared, dict) or not all(isinstance(s, Spec) for s in declared.values()):
        raise Error("expected the handler's inputs to be a dict from names to tensorferry.Spec")
    return declared


def graph_knows_inputs(runner: Runner) -> bool:
    hooks_change_inputs = {"prepare", "forward"} & runner.own_hooks
    is_graph = isinstance(runner.handler.model, GraphModel)
    return is_graph and not hooks_change_inputs and not declared_inputs(runner)


def first_intake(runner: Runner) -> Intake:
    """An intake with the signature that is known without running the model."""
    callee = runner.callee()
    declared = declared_inputs(runner)
    first = decode(next(iter(runner.examples.values()))) if runner.examples else None
    packaging = packaging_of(first) if runner.examples else None
    prepares = "prepare" in runner.own_hooks
    if declared:
        renames = not callee.takes_other_inputs and declared.keys() - callee.inputs.keys()
        return Intake(Signature(declared), tuple if renames and not prepares else packaging)

    signature = adapt.ANYTHING if prepares else callee
    if runner.examples:
        signature = adapt.with_numbered_inputs(signature, len(as_arguments(first)[0]))
    return Intake(signature, packaging)


def settle_signature(runner: Runner, initial: State) -> None:
    intake = runner.intake = first_intake(runner)
    signature = intake.signature
    stored = runner.folder / SIGNATURE_FILE
    finishes = "finish" in runner.own_hooks
    if stored.exists():
        plain = json.loads(stored.read_bytes())
        signature = signature_from_plain(
            {**plain, "inputs": plain.get(_ALL_INPUTS, plain["inputs"])}
        )
    elif runner.examples:
        examples = _examples(runner)
        trial = functools.partial(_trial, runner, initial)
        resize = not runner.bad_index_is_fatal
        if not declared_inputs(runner) and not graph_knows_inputs(runner):
            signature = discovery.guess_inputs(signature, examples, trial, resize)
        if finishes or not signature.outputs:
            answered = [(each, trial(each, made_up=False)) for each in examples]
            observed = discovery.observe_outputs(signature, answered, trial, resize)
            signature = replace(signature, outputs=observed)
        if not isinstance(runner.loaded, (AotModel, OnnxModel)):  # their operators are hidden
            first_output = functools.partial(_first_output, runner)
            signature = with_ranges(signature, examples, first_output, _largest_table(runner))
    elif finishes:
        signature = replace(signature, outputs={})
    signature = _with_columns(signature, runner.settings.example_columns)
    # Stored with all of its guessed ranges, as the archive may be served on another device.
    runner.findings[SIGNATURE_FILE] = _to_store(signature, runner.settings.state)
    if runner.bad_index_is_fatal and not hugging_face.is_pretrained(runner.handler.model):
        signature = without_doubtful_ranges(signature, _examples(runner))
    runner.intake = intake._replace(signature=signature)


def _to_store(signature: Signature, links: object) -> dict[str, Any]:
    """Whoever describes the archive to a caller reads it too, and callers send no state."""
    plain = signature_to_plain(signature)
    if isinstance(links, dict):
        plain[_ALL_INPUTS] = plain["inputs"]
        plain["inputs"] = {name: s for name, s in plain["inputs"].items() if name not in links}
    return plain


def _with_columns(signature: Signature, columns: tuple[str, ...] | None) -> Signature:
    """Give the first input the names from its examples' header."""
    if not columns or not signature.inputs:
        return signature
    name, spec = next(iter(signature.inputs.items()))
    if spec.columns not in (None, columns):
        raise Error(
            f"expected the examples to have the columns {listed(spec.columns or ())}, in the order "
            f"that the handler declares, got {listed(columns)}"
        )
    return replace(signature, inputs={**signature.inputs, name: replace(spec, columns=columns)})


def _examples(runner: Runner) -> list[dict[str, Any]]:
    return [runner.intake.inputs_of(decode(message)) for message in runner.examples.values()]


def _largest_table(runner: Runner) -> int:
    """The rows of the largest embedding. 0 for Hugging Face, whose options select no table."""
    if hugging_face.is_pretrained(runner.handler.model):
        return 0
    tables = (layer for layer in runner.layers() if "Embedding" in class_name(layer))
    weights = (getattr(table, "weight", None) for table in tables)
    return max((len(w) for w in weights if isinstance(w, torch.Tensor)), default=sys.maxsize)


def _first_output(runner: Runner, inputs: dict[str, Any]) -> Any:
    output = runner.forward(runner.prepared(runner.intake.value_of(inputs)))
    return next(output, None) if isinstance(output, Iterator) else output


def _trial(runner: Runner, initial: State, inputs: dict[str, Any], *, made_up: bool = True) -> Any:
    initial.restore()  # some models, such as Swin, permanently adapt to a size that they see
    with indices.checked() if made_up and runner.bad_index_is_fatal else contextlib.nullcontext():
        return _reply_to(runner, inputs)


def _reply_to(runner: Runner, inputs: dict[str, Any]) -> Any:
    value = runner.intake.value_of(copy.deepcopy(inputs))
    output = runner.forward(runner.prepared(value))
    if isinstance(output, Iterator):  # a stream is described by its first value
        output = next(output, _NOTHING)
        if output is _NOTHING:
            return {}
    return decode(encode(outputs.sendable(runner.finished(output, value), None)))
