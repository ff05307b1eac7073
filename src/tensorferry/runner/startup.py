"""What a worker does between loading its model and serving it.

It runs the examples, settles the signature, decides on batching, compiles, and warms up.
Compiling comes after the trials, whose odd sizes would each cost a compilation.
"""

import copy
import inspect
import json
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorferry.errors import EncodeError, Error, quoted, suggestion
from tensorferry.files.mar import SIGNATURE_FILE
from tensorferry.hosts.torchserve.host import request_value
from tensorferry.protocol.options import CallOptions
from tensorferry.runner import axes as trees
from tensorferry.runner import discovery, log, outputs, streaming
from tensorferry.runner.batching import plan, proof
from tensorferry.runner.core import Pipeline
from tensorferry.runner.intake import Intake, explained, form_of, path_in
from tensorferry.runner.loading import adapt
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.graph import GraphModel, numbered_names
from tensorferry.runner.request import Job
from tensorferry.wire.checks import as_arguments
from tensorferry.wire.decoder import decode, read_header
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import Signature, Spec, signature_from_plain

_WARMUP_RUNS = 3  # TorchScript profiles, then optimises, and only then is at speed
_EVERY_BATCH_SIZE_UP_TO = 8
_MAX_GUARDS_SHOWN = 3
_AS_STREAM = CallOptions(values=True)
_NOTHING = object()


def start(
    pipeline: Pipeline, loaded: Any, folder: Path, example_names: list[str], batch_size: int
) -> list[str]:
    """Make the pipeline ready. Returns what the user should know of it, which is also logged."""
    handler, settings = pipeline.handler, pipeline.settings
    adapt.apply_settings(handler.model, settings)
    study = _Study(pipeline, example_names)
    study.run_examples()
    if isinstance(loaded, AotModel):
        loaded.stop_learning(sizes_are_declared=bool(_declared_inputs(pipeline)))
    with torch.inference_mode():
        study.settle_signature(folder / SIGNATURE_FILE)
        verdicts = study.decide_batching(batch_size, loaded) if batch_size > 1 else []
    notes = [f"batching: {verdict}" for verdict in verdicts]
    if isinstance(loaded, ExportedModel) and loaded.guards:
        shown, more = loaded.guards[:_MAX_GUARDS_SHOWN], loaded.guards[_MAX_GUARDS_SHOWN:]
        rest = f" (and {len(more)} more conditions)" if more else ""
        notes.append(f"the export takes only sizes for which {' and '.join(shown)}{rest}")
    if not study.has_examples:
        notes.append("there is no example, so there is no warmup, and the signature may say little")
    if batch_size > 1 and inspect.isgeneratorfunction(handler.forward):
        notes.append("a stream holds up its batch mates; use a batch size of 1, and more workers")
    for note in notes:
        log.note(note)
    if settings.compile is not None:
        handler.model = adapt.compiled(handler.model, settings.method, settings.compile)
    for size in _warmup_sizes(batch_size):
        for _ in range(_WARMUP_RUNS):
            study.run_examples(size)
    return notes


class _Study:
    def __init__(self, pipeline: Pipeline, example_names: list[str]) -> None:
        self._pipeline = pipeline
        self._handler = pipeline.handler
        self._declared = _declared_inputs(pipeline)
        self._reshapes = bool({"prepare", "forward"} & pipeline.own_hooks)
        self._on_gpu = self._handler.device.type == "cuda"
        self._examples = self._gather_examples(example_names)
        self.has_examples = bool(self._examples)
        self._batchable: set[str] = set()
        pipeline.intake = self._first_intake()

    @torch.inference_mode()
    def run_examples(self, copies: int = 1) -> None:
        """By the same road as real requests, so that what is compiled and cached fits those."""
        for name, message in self._examples.items():
            if copies == 1 or name in self._batchable:
                buffers = [memoryview(bytearray(message)) for _ in range(copies)]
                jobs = self._pipeline.admit(
                    [Job(name, request_value(b, read_header(b)), _AS_STREAM) for b in buffers]
                )
                self._pipeline.run(jobs)
                streaming.rehearse(jobs)
                if error := next((job.error for job in jobs if job.error), None):
                    raise Error(f"{name} failed: {explained(str(error), decode(message))}")

    def settle_signature(self, stored: Path) -> None:
        intake = self._pipeline.intake = self._first_intake()
        signature = intake.signature
        if stored.exists():
            signature = signature_from_plain(json.loads(stored.read_bytes()))
        elif self._examples:
            # On a GPU, a trial that indexes out of range would end the process.
            examples = [intake.inputs_of(decode(message)) for message in self._examples.values()]
            trials = examples, self._reply_to, not self._on_gpu
            if not self._declared and not self._model_tells():
                signature = discovery.guess_inputs(signature, *trials)
            if "finish" in self._pipeline.own_hooks or not signature.outputs:
                signature = replace(
                    signature, outputs=discovery.observe_outputs(signature, *trials)
                )
        elif "finish" in self._pipeline.own_hooks:
            signature = replace(signature, outputs={})
        self._pipeline.intake = intake._replace(signature=signature)

    def decide_batching(self, batch_size: int, loaded: Any) -> list[str]:
        settings, batcher = self._pipeline.settings, self._pipeline.batcher
        if settings.batching == "never":
            return ["requests run alone: the setting batching says so"]
        if not self._examples:
            return ["requests run alone: there is no example to show that batching is safe"]
        if settings.batching == "auto" and self._generates():
            return ["requests run alone: generate pads each answer to the longest in its batch"]

        by_form: dict[Hashable, dict[str, tuple[Any, Any]]] = {}
        for name, message in self._examples.items():
            value, _ = self._pipeline.intake.admit(decode(message))
            prepared = copy.deepcopy(self._pipeline.prepared(value))
            by_form.setdefault(plan.form_of(prepared), {})[name] = value, prepared

        # Compiled kernels, like a GPU, may end the process on a bad index.
        cautious = self._on_gpu or isinstance(loaded, AotModel)
        rules = proof.Rules(batch_size, settings.batching == "auto", cautious)
        batcher.keyword_order_matters = self._callee().takes_other_inputs
        verdicts = []
        unpadded = dict(settings.pad)
        for alike in by_form.values():
            name, (value, prepared) = next(iter(alike.items()))
            verdict = batcher.study(
                [example for _, example in alike.values()],
                self._pipeline.forward,
                self._at_paths(prepared, self._named_batch_axes(value)),
                self._at_paths(prepared, {(key,): n for key, n in settings.pad.items()}),
                rules,
            )
            verdicts.append(f"requests like {name} {verdict}")
            unpadded = {
                k: n for k, n in unpadded.items() if not self._at_paths(prepared, {(k,): n})
            }
            if batcher.plan_for(prepared):
                self._batchable.update(alike)
        self._pipeline.transfer.wait()
        for key in unpadded:
            hint = suggestion(key, self._names_of_prepared())
            raise Error(f'setting "pad": the model gets no tensor named {quoted(key)}{hint}')
        return verdicts

    def _gather_examples(self, names: list[str]) -> dict[str, bytes]:
        values = self._handler.examples()
        if isinstance(values, torch.Tensor | dict | str | bytes):
            raise Error("examples() has to yield requests, or return a list of them")
        values = list(values)
        if not values and self._model_tells() and not self._declared:
            fixed = self._pipeline.settings.kwargs
            own = self._handler.model.examples
            values = [{key: item for key, item in e.items() if key not in fixed} for e in own]
            names = ["the exported program's example"]
        examples = {}
        for number, value in enumerate(values, 1):
            name = names[number - 1] if names else f"example {number}"
            try:
                examples[name] = encode(value)
            except EncodeError as error:
                raise Error(f"{name} could not be a request: {error}") from None
        return examples

    def _first_intake(self) -> Intake:
        """What is known before any trial."""
        callee = self._callee()
        first = decode(next(iter(self._examples.values()))) if self._examples else None
        form = form_of(first) if self._examples else None
        prepares = "prepare" in self._pipeline.own_hooks
        if self._declared:
            renames = not callee.takes_other_inputs and self._declared.keys() - callee.inputs.keys()
            return Intake(Signature(self._declared), tuple if renames and not prepares else form)

        signature = adapt.ANYTHING if prepares else callee
        if self._examples and signature.takes_other_inputs:
            unnamed = numbered_names(len(as_arguments(first)[0]))[len(signature.inputs) :]
            extra = {name: Spec(optional=True) for name in unnamed}
            signature = replace(signature, inputs={**signature.inputs, **extra})
        return Intake(signature, form)

    def _callee(self) -> Signature:
        """What `forward` takes from a request."""
        settings = self._pipeline.settings
        if "forward" in self._pipeline.own_hooks:
            signature = adapt.parameters_of(self._handler.forward)
        else:
            signature = adapt.signature_of(self._handler.model, settings.method)
        for name in settings.kwargs:
            if name not in signature.inputs and not signature.takes_other_inputs:
                hint = suggestion(name, signature.inputs)
                raise Error(f'setting "kwargs": the model takes no {quoted(name)}{hint}')
        inputs = {name: s for name, s in signature.inputs.items() if name not in settings.kwargs}
        return replace(signature, inputs=inputs)

    def _generates(self) -> bool:
        """Made-up prompts seldom end early, so no trial would see the padding."""
        model, method = self._handler.model, self._pipeline.settings.method
        callees = self._handler.forward, getattr(model, method or "forward", model)
        return method == "generate" or any(map(_calls_generate, callees))

    def _model_tells(self) -> bool:
        return isinstance(self._handler.model, GraphModel) and not self._reshapes

    def _reply_to(self, inputs: dict[str, Any]) -> Any:
        value = self._pipeline.intake.value_of(copy.deepcopy(inputs))
        output = self._pipeline.forward(self._pipeline.prepared(value))
        if isinstance(output, Iterator):  # a stream is described by its first value
            output = next(output, _NOTHING)
            if output is _NOTHING:
                return {}
        return decode(encode(outputs.sendable(self._handler.finish(output, value), None)))

    def _named_batch_axes(self, value: Any) -> trees.Axes:
        intake = self._pipeline.intake
        if "prepare" in self._pipeline.own_hooks or intake.signature.sizes_are_guessed:
            return {}
        return discovery.batch_axes(intake.signature.inputs, intake.inputs_of(value))

    def _names_of_prepared(self) -> list[str]:
        prepares = "prepare" in self._pipeline.own_hooks
        return list((self._callee() if prepares else self._pipeline.intake.signature).inputs)

    def _at_paths(self, prepared: Any, by_name: dict[trees.Path, Any]) -> dict[trees.Path, Any]:
        """Keyed by where the named tensors lie in the model's input. Absent ones are left out."""
        names, tensors = self._names_of_prepared(), trees.shaped_tensors(prepared)
        placed = {path_in(prepared, names, path): item for path, item in by_name.items()}
        return {path: placed[path] for path in tensors if path in placed}


def _declared_inputs(pipeline: Pipeline) -> dict[str, Spec]:
    declared = pipeline.settings.inputs or pipeline.handler.inputs or {}
    if not isinstance(declared, dict) or not all(isinstance(s, Spec) for s in declared.values()):
        raise Error("expected the handler's inputs to be a dict from names to tensorferry.Spec")
    return declared


def _calls_generate(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and "generate" in code.co_names


def _warmup_sizes(batch_size: int) -> list[int]:
    """Ends with 1, so that what a lone first request needs is freshest."""
    sizes = range(1, batch_size + 1)
    chosen = [n for n in sizes if n <= _EVERY_BATCH_SIZE_UP_TO or n.bit_count() == 1]
    return [*dict.fromkeys([*chosen, batch_size]), *([1] if batch_size > 1 else [])]
