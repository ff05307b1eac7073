"""What a runner does before it serves.

It loads the model, runs the examples, determines the signature, decides on batching, compiles, and
warms up. Compiling comes after the trials, because each of their odd sizes would cost a
compilation. Last, it removes every trace of those runs.
"""

import gc

import torch

from tensorferry.runner.core import Runner
from tensorferry.runner.intake import Records, as_one_input
from tensorferry.runner.loading import adapt
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.exported import ExportedModel
from tensorferry.runner.loading.train_mode import train_mode_warning
from tensorferry.runner.startup import signature, state
from tensorferry.runner.startup.batching import settle_batching, usual_batch_sizes
from tensorferry.runner.startup.examples import (
    example_files,
    gather_examples,
    run_example,
    run_first,
)
from tensorferry.runner.startup.placement import report_device
from tensorferry.runner.startup.streams import settle_streams
from tensorferry.runner.state.sharing import Sharing
from tensorferry.runner.state.snapshot import State, random_state
from tensorferry.wire.encoder import encode
from tensorferry.wire.signature import Signature

_WARMUP_RUNS = 3  # TorchScript profiles one run and optimises the next, so the third is fast
_MAX_GUARDS_SHOWN = 3


def start(runner: Runner, batch_size: int) -> None:
    # What exists before `load` is not made again by a second `load`, so all of it is saved.
    has_examples = "examples" in runner.own_hooks or example_files(runner)
    unloaded = runner.state.snapshot("complete") if has_examples else State(())
    _load(runner)
    finding, is_restored = _run_examples(runner, batch_size)
    if not is_restored:
        runner.notes.append("warmup changed what cannot be put back, so the model is loaded again")
        _load_again(runner, unloaded)
    if isinstance(runner.loaded, AotModel) and runner.examples:
        runner.loaded.load_code()
    if runner.batcher.plans:
        runner.sharing = Sharing(runner.state.hooks, runner.handler.device)
    if runner.cast:
        runner.cast.is_warming_up = False
    state.open_sessions(runner, finding, was_reloaded=not is_restored)
    runner.transfer.wait()  # a worker whose device has failed must not become ready
    report_device(runner)


def _load(runner: Runner) -> None:
    runner.handler.model = runner.handler.load(str(runner.folder))
    adapt.apply_settings(runner.handler.model, runner.settings)


def _load_again(runner: Runner, unloaded: State) -> None:
    unloaded.restore(partly=True)
    runner.handler.model = None
    if not isinstance(runner.loaded, AotModel):  # which has learnt its sizes from the examples
        runner.loaded = None
    gc.collect()  # two copies may not fit
    _load(runner)
    _compile(runner)


def _compile(runner: Runner) -> None:
    handler = runner.handler
    settings = runner.settings
    if settings.compile is not None:
        handler.model = adapt.compiled(handler.model, settings.method, settings.compile)


def _run_examples(runner: Runner, batch_size: int) -> tuple[state.Finding, bool]:
    """Returns what the model keeps between calls, and whether it is now as it was loaded."""
    handler = runner.handler
    settings = runner.settings
    runner.warnings += filter(None, [train_mode_warning(handler.model, settings.method)])
    _take_examples(runner)
    loaded = runner.state.snapshot() if runner.examples else State(())
    seeds = random_state(handler.device)
    # Trials start from `set_up`, so that what the first call sets up is not made anew for each.
    set_up, varies = run_first(runner, loaded) if runner.examples else (loaded, False)
    is_restored = not (varies and state.holds_iterator(runner.state.reach()))
    finding = state.Finding()
    if runner.examples:
        finding = state.examine_state(runner, loaded, set_up, varies=varies)
    state.report_state(runner, finding)
    if isinstance(runner.loaded, AotModel):
        runner.loaded.finish_examples(sizes_are_declared=bool(signature.declared_inputs(runner)))
    with torch.inference_mode(), runner.transfer.unpinned():
        signature.settle_signature(runner, set_up)
        set_up.restore()
        batchable = settle_batching(runner, batch_size) if batch_size > 1 else set()
    runner.notes += _notes_on_limits(runner)

    latest = loaded
    if settings.compile is not None:  # compiling is a change that has to stay
        is_restored &= loaded.restore()
        _compile(runner)
        latest = runner.state.snapshot()
    state.check_declared(runner)
    _warm_up(runner, batch_size, batchable)
    settle_streams(runner, finding)
    is_restored &= latest.restore()
    if not is_restored:  # for the globals of the modules that `load` has imported
        loaded.restore(partly=True)
    seeds.restore()
    return finding, is_restored


def _take_examples(runner: Runner) -> None:
    handler = runner.handler
    own_hooks = runner.own_hooks
    callee = getattr(handler.model, runner.settings.method or "forward", handler.model)
    runner.records = Records(handler.forward if "forward" in own_hooks else callee)
    examples = gather_examples(runner, use_exported_example=signature.graph_knows_inputs(runner))
    declared = signature.declared_inputs(runner)
    known = Signature(declared) if declared or "prepare" in own_hooks else runner.callee()
    for name, value in examples.items():
        runner.examples[name] = encode(as_one_input(value, known, runner.records.kinds, guess=True))
    runner.intake = signature.first_intake(runner)


def _notes_on_limits(runner: Runner) -> list[str]:
    notes = []
    if isinstance(runner.loaded, ExportedModel) and (guards := runner.loaded.guards):
        shown = guards[:_MAX_GUARDS_SHOWN]
        more = guards[_MAX_GUARDS_SHOWN:]
        rest = f" (and {len(more)} more conditions)" if more else ""
        notes.append(f"the export takes only sizes for which {' and '.join(shown)}{rest}")
    if not runner.examples:
        notes.append("there is no example, so there is no warmup, and the signature may be vague")
    return notes


def _warm_up(runner: Runner, batch_size: int, batchable: set[str]) -> None:
    """Run the examples at each batch size. Size 1 comes last, as the first call is often alone."""
    sizes = [1]
    if _specialises(runner):
        each = [1, *usual_batch_sizes(batch_size), 1] if batch_size > 1 else [1]
        sizes = [size for size in each for _ in range(_WARMUP_RUNS)]
    for size in sizes:
        for name, message in runner.examples.items():
            if size == 1 or name in batchable:
                run_example(runner, name, message, size)


def _specialises(runner: Runner) -> bool:
    """Whether the model compiles or selects kernels for each new input size."""
    is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in runner.layers())
    return runner.compiles() or is_scripted or runner.handler.device.type != "cpu"
