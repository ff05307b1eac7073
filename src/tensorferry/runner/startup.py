"""What a runner does between loading its model and serving it.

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
from tensorferry.files.mar import EXAMPLE_FILES, SIGNATURE_FILE
from tensorferry.runner import discovery, outputs
from tensorferry.runner.axes import Axes, free_axes, shaped_tensors
from tensorferry.runner.batching import plan, proof
from tensorferry.runner.core import Runner
from tensorferry.runner.intake import Intake, packaging_of, path_in, unwrapped, with_dtype_hint
from tensorferry.runner.loading import adapt
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.graph import GraphModel
from tensorferry.runner.request import Request
from tensorferry.wire import trees
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import BATCH, Signature, Spec, as_arguments, signature_from_plain
from tensorferry.wire.structure import unwrapped

_WARMUP_RUNS = 3  # TorchScript profiles, then optimises, and only then is at speed
_EVERY_BATCH_SIZE_UP_TO = 8
_MAX_GUARDS_SHOWN = 3
_WARMUP_VALUES = 16  # of a stream, which may be endless
_NOTHING = object()


def start(runner: Runner, batch_size: int) -> None:
    """Make the runner ready, once its handler has a model."""
    handler, settings, loaded = runner.handler, runner.settings, runner.loaded
    adapt.apply_settings(handler.model, settings)
    startup = _Startup(runner)
    startup.run_examples()
    if isinstance(loaded, AotModel):
        loaded.stop_learning(sizes_are_declared=bool(_declared_inputs(runner)))
    with torch.inference_mode():
        startup.settle_signature(runner.folder / SIGNATURE_FILE)
        verdicts = startup.decide_batching(batch_size, loaded) if batch_size > 1 else []
    notes = runner.notes = [f"batching: {verdict}" for verdict in verdicts]
    if isinstance(loaded, ExportedModel) and loaded.guards:
        shown, more = loaded.guards[:_MAX_GUARDS_SHOWN], loaded.guards[_MAX_GUARDS_SHOWN:]
        rest = f" (and {len(more)} more conditions)" if more else ""
        notes.append(f"the export takes only sizes for which {' and '.join(shown)}{rest}")
    if not startup.has_examples:
        notes.append("there is no example, so there is no warmup, and the signature may say little")
    if batch_size > 1 and inspect.isgeneratorfunction(handler.forward):
        notes.append("a stream holds up its batch mates; use a batch size of 1, and more workers")
    if settings.compile is not None:
        handler.model = adapt.compiled(handler.model, settings.method, settings.compile)
    for size in _warmup_sizes(batch_size):
        for _ in range(_WARMUP_RUNS):
            startup.run_examples(size)


def example_files(runner: Runner) -> list[Path]:
    return sorted(runner.folder.glob(EXAMPLE_FILES))


class _Startup:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._handler = runner.handler
        self._declared = _declared_inputs(runner)
        self._hooks_change_inputs = bool({"prepare", "forward"} & runner.own_hooks)
        self._on_gpu = self._handler.device.type == "cuda"
        self._examples = self._gather_examples()
        self.has_examples = bool(self._examples)
        self._batchable: set[str] = set()
        runner.intake = self._first_intake()

    @torch.inference_mode()
    def run_examples(self, copies: int = 1) -> None:
        """In the same way as real requests, so that what is compiled and cached fits those."""
        for name, message in self._examples.items():
            if copies == 1 or name in self._batchable:
                requests = [Request(name, self._runner.events) for _ in range(copies)]
                for request in requests:
                    request.value = unwrapped(decode(bytearray(message), copy=False))
                    request.max_values = _WARMUP_VALUES
                self._runner.admit(requests)
                self._runner.run(requests)
                if error := next((request.error for request in requests if request.error), None):
                    raise Error(f"{name} failed: {with_dtype_hint(str(error), decode(message))}")

    def settle_signature(self, stored: Path) -> None:
        intake = self._runner.intake = self._first_intake()
        signature = intake.signature
        if stored.exists():
            signature = signature_from_plain(json.loads(stored.read_bytes()))
        elif self._examples:
            # On a GPU, a trial that indexes out of range would end the process.
            examples = [intake.inputs_of(decode(message)) for message in self._examples.values()]
            trials = examples, self._reply_to, not self._on_gpu
            if not self._declared and not self._graph_knows_inputs():
                signature = discovery.guess_inputs(signature, *trials)
            if "finish" in self._runner.own_hooks or not signature.outputs:
                signature = replace(
                    signature, outputs=discovery.observe_outputs(signature, *trials)
                )
        elif "finish" in self._runner.own_hooks:
            signature = replace(signature, outputs={})
        self._runner.intake = intake._replace(signature=signature)

    def decide_batching(self, batch_size: int, loaded: Any) -> list[str]:
        settings, batcher = self._runner.settings, self._runner.batcher
        if settings.batching == "never":
            return ["requests run alone: the setting batching says so"]
        if not self._examples:
            return ["requests run alone: there is no example to show that batching is safe"]
        if settings.batching == "auto" and self._generates():
            return ["requests run alone: generate pads each answer to the longest in its batch"]

        by_form: dict[Hashable, dict[str, tuple[Any, Any]]] = {}
        for name, message in self._examples.items():
            value, _ = self._runner.intake.admit(decode(message))
            prepared = copy.deepcopy(self._runner.prepared(value))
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
                self._runner.forward,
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
        self._runner.transfer.wait()
        for key in unpadded:
            hint = suggestion(key, self._names_of_prepared())
            raise Error(f'setting "pad": the model gets no tensor named {quoted(key)}{hint}')
        return verdicts

    def _gather_examples(self) -> dict[str, bytes]:
        packed = [] if "examples" in self._runner.own_hooks else example_files(self._runner)
        names = [path.stem for path in packed]
        values = self._handler.examples()
        if isinstance(values, (torch.Tensor, dict, str, bytes)):
            raise Error("examples() has to yield requests, or return a list of them")
        values = list(values)
        if not values and self._graph_knows_inputs() and not self._declared:
            fixed = self._runner.settings.kwargs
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
        packaging = packaging_of(first) if self._examples else None
        prepares = "prepare" in self._runner.own_hooks
        if self._declared:
            renames = not callee.takes_other_inputs and self._declared.keys() - callee.inputs.keys()
            return Intake(
                Signature(self._declared), tuple if renames and not prepares else packaging
            )

        signature = adapt.ANYTHING if prepares else callee
        if self._examples:
            signature = adapt.with_numbered_inputs(signature, len(as_arguments(first)[0]))
        return Intake(signature, packaging)

    def _callee(self) -> Signature:
        """What `forward` takes from a request."""
        settings = self._runner.settings
        if "forward" in self._runner.own_hooks:
            signature = adapt.parameters_of(self._handler.forward)
        else:
            signature = adapt.signature_of(self._handler.model, settings.method)
        for name in settings.kwargs:
            if name not in signature.inputs and not signature.takes_other_inputs:
                hint = suggestion(name, signature.inputs)
                raise Error(f'setting "kwargs": the model takes no {quoted(name)}{hint}')
        return adapt.without_inputs(signature, settings.kwargs)

    def _generates(self) -> bool:
        """Made-up prompts seldom end early, so no trial would see the padding."""
        model, method = self._handler.model, self._runner.settings.method
        callees = self._handler.forward, getattr(model, method or "forward", model)
        return method == "generate" or any(map(_calls_generate, callees))

    def _graph_knows_inputs(self) -> bool:
        return isinstance(self._handler.model, GraphModel) and not self._hooks_change_inputs

    def _reply_to(self, inputs: dict[str, Any]) -> Any:
        value = self._runner.intake.value_of(copy.deepcopy(inputs))
        output = self._runner.forward(self._runner.prepared(value))
        if isinstance(output, Iterator):  # a stream is described by its first value
            output = next(output, _NOTHING)
            if output is _NOTHING:
                return {}
        return decode(encode(outputs.sendable(self._handler.finish(output, value), None)))

    def _named_batch_axes(self, value: Any) -> Axes:
        intake = self._runner.intake
        if "prepare" in self._runner.own_hooks or intake.signature.sizes_are_guessed:
            return {}
        return dict(free_axes(intake.signature.inputs, intake.inputs_of(value)).get(BATCH, []))

    def _names_of_prepared(self) -> list[str]:
        prepares = "prepare" in self._runner.own_hooks
        return list((self._callee() if prepares else self._runner.intake.signature).inputs)

    def _at_paths(self, prepared: Any, by_name: dict[trees.Path, Any]) -> dict[trees.Path, Any]:
        """Keyed by where the named tensors lie in the model's input. Absent ones are left out."""
        names, tensors = self._names_of_prepared(), shaped_tensors(prepared)
        placed = {path_in(prepared, names, path): item for path, item in by_name.items()}
        return {path: placed[path] for path in tensors if path in placed}


def _declared_inputs(runner: Runner) -> dict[str, Spec]:
    declared = runner.settings.inputs or runner.handler.inputs or {}
    if not isinstance(declared, dict) or not all(isinstance(s, Spec) for s in declared.values()):
        raise Error("expected the handler's inputs to be a dict from names to tensorferry.Spec")
    return declared


def _calls_generate(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and "generate" in code.co_names


def _warmup_sizes(batch_size: int) -> list[int]:
    """Ends with 1, so that what a lone first request needs is freshest."""
    sizes = range(1, batch_size + 1)
    chosen = [n for n in sizes if n <= _EVERY_BATCH_SIZE_UP_TO or not n & (n - 1)]
    return [*dict.fromkeys([*chosen, batch_size]), *([1] if batch_size > 1 else [])]
