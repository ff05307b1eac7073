"""What a runner does between loading its model and serving it.

It runs the examples, determines the signature, decides on batching, compiles, and warms up.
Compiling comes after the trials, because each of their odd sizes would cost a compilation.
"""

import inspect

import torch

from tensorferry.runner.core import Runner
from tensorferry.runner.intake import as_one_input
from tensorferry.runner.loading import adapt
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.records import Records
from tensorferry.runner.loading.train_mode import train_mode_warning
from tensorferry.runner.startup import signature
from tensorferry.runner.startup.batching import settle_batching
from tensorferry.runner.startup.examples import gather_examples, run_example
from tensorferry.runner.startup.first_runs import run_first
from tensorferry.runner.startup.placement import report_device
from tensorferry.runner.state import State
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import Signature

_WARMUP_RUNS = 3  # TorchScript profiles one run and optimises the next, so the third is fast
_EVERY_BATCH_SIZE_UP_TO = 8
_MAX_GUARDS_SHOWN = 3


def start(runner: Runner, batch_size: int) -> None:
    """Make the runner ready, once its handler has a model."""
    handler, settings = runner.handler, runner.settings
    adapt.apply_settings(handler.model, settings)
    runner.warnings += filter(None, [train_mode_warning(handler.model, settings.method)])
    _take_examples(runner)
    initial = State(runner.modules() if runner.examples else ())
    if runner.examples:
        run_first(runner, initial)
    if isinstance(runner.loaded, AotModel):
        runner.loaded.finish_examples(sizes_are_declared=bool(signature.declared_inputs(runner)))
    with torch.inference_mode(), runner.transfer.unpinned():
        signature.settle_signature(runner, initial)
        initial.restore()
        batchable = settle_batching(runner, batch_size) if batch_size > 1 else set()
    runner.notes += _notes_on_limits(runner, batch_size)
    if settings.compile is not None:
        handler.model = adapt.compiled(handler.model, settings.method, settings.compile)
    _warm_up(runner, batch_size, batchable)
    initial.restore()
    runner.transfer.wait()  # a worker whose device has failed must not become ready
    report_device(runner)


def _take_examples(runner: Runner) -> None:
    handler, own_hooks = runner.handler, runner.own_hooks
    callee = getattr(handler.model, runner.settings.method or "forward", handler.model)
    runner.records = Records(handler.forward if "forward" in own_hooks else callee)
    examples = gather_examples(runner, use_exported_example=signature.graph_knows_inputs(runner))
    declared = signature.declared_inputs(runner)
    known = Signature(declared) if declared or "prepare" in own_hooks else runner.callee()
    for name, value in examples.items():
        runner.examples[name] = encode(as_one_input(value, known, runner.records.kinds, guess=True))
    runner.intake = signature.first_intake(runner)


def _notes_on_limits(runner: Runner, batch_size: int) -> list[str]:
    notes = []
    if isinstance(runner.loaded, ExportedModel) and (guards := runner.loaded.guards):
        shown, more = guards[:_MAX_GUARDS_SHOWN], guards[_MAX_GUARDS_SHOWN:]
        rest = f" (and {len(more)} more conditions)" if more else ""
        notes.append(f"the export takes only sizes for which {' and '.join(shown)}{rest}")
    if not runner.examples:
        notes.append("there is no example, so there is no warmup, and the signature may be vague")
    if batch_size > 1 and inspect.isgeneratorfunction(runner.handler.forward):
        notes.append(
            "a stream delays the rest of its batch; use a batch size of 1, and more workers"
        )
    return notes


def _warm_up(runner: Runner, batch_size: int, batchable: set[str]) -> None:
    """Run the examples at each batch size. Size 1 comes last, as the first call is often alone."""
    sizes = [1]
    if _specialises(runner):
        larger = [
            n for n in range(2, batch_size) if n <= _EVERY_BATCH_SIZE_UP_TO or not n & (n - 1)
        ]
        each = [1, *larger, batch_size, 1] if batch_size > 1 else [1]
        sizes = [size for size in each for _ in range(_WARMUP_RUNS)]
    for size in sizes:
        for name, message in runner.examples.items():
            if size == 1 or name in batchable:
                run_example(runner, name, message, size)


def _specialises(runner: Runner) -> bool:
    """Whether the model compiles or selects kernels for each new input size."""
    has_compiled = adapt.graphs_compiled() > runner.graphs_before_loading
    is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in runner.layers())
    compiles = runner.settings.compile is not None or has_compiled
    return compiles or is_scripted or runner.handler.device.type != "cpu"
