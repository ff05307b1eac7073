"""Decides which requests may share a forward pass, from the archive's verdicts or by trials."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from tensorferry import __version__
from tensorferry.errors import Error, listed, quoted, suggestion
from tensorferry.files.mar import BATCHING_FILE
from tensorferry.runner import dispatch, indices
from tensorferry.runner.axes import Axes, free_axes, shaped_tensors
from tensorferry.runner.batching import trials, verdicts
from tensorferry.runner.batching.agreement import without_tf32
from tensorferry.runner.batching.plan import Plan, form_of
from tensorferry.runner.batching.sizes import Examiner, Sizes
from tensorferry.runner.batching.verdicts import OVERRULE, Verdict, decide
from tensorferry.runner.core import Runner
from tensorferry.runner.intake import path_in
from tensorferry.runner.loading import hugging_face
from tensorferry.runner.loading.aot import AotModel
from tensorferry.runner.loading.onnx import OnnxModel
from tensorferry.runner.startup.examples import other_request
from tensorferry.runner.state.sharing import PASS_DATA_ON, Sharing
from tensorferry.runner.state.snapshot import State
from tensorferry.wire import trees
from tensorferry.wire.decoder import decode
from tensorferry.wire.signature import BATCH

_LIBRARIES = ("torch", "transformers", "onnxruntime")  # another version may run other operators
# Archives store these as keys, so they cannot be reworded.
_DEVICE = "kind of device"
_SETTINGS = "set of settings"
_EXAMPLES = "set of examples"
# Raised when the examination gets stricter, so that older verdicts are not trusted.
_EXAMINATION = {"version of the examination": 2}
_EVERY_BATCH_SIZE_UP_TO = 8


class _Example(NamedTuple):
    name: str
    value: Any
    prepared: Any


def settle_batching(runner: Runner, batch_size: int) -> set[str]:
    """Returns the names of the examples that may share a pass."""
    if reason := _why_not_examined(runner):
        runner.notes.append(f"batching: requests run alone: {reason}")
        return set()
    by_form: dict[Hashable, list[_Example]] = {}
    for name, message in runner.examples.items():
        value, _ = runner.intake.admit(decode(message))
        prepared = copy.deepcopy(runner.prepared(value))
        by_form.setdefault(form_of(prepared), []).append(_Example(name, value, prepared))
    _check_pad(runner, [alike[0] for alike in by_form.values()])

    facts = _facts(runner, by_form)
    path = runner.folder / BATCHING_FILE
    found = verdicts.stored(path, batch_size, facts)
    if isinstance(found, str):
        if path.exists():
            runner.notes.append(f"batching: the model is examined again, as {found}")
        found = _examine_all(runner, list(by_form.values()), batch_size, facts)
    if runner.settings.batching == "auto":
        found = _with_sizes(runner, by_form, found, batch_size)
    runner.findings[BATCHING_FILE] = verdicts.to_plain(found, batch_size, facts)

    runner.batcher.keyword_order_matters = runner.callee().takes_other_inputs
    batchable: set[str] = set()
    for (form, alike), (text, plan, _) in zip(by_form.items(), found):
        runner.notes.append(f"batching: requests like {alike[0].name} {text}")
        if plan:
            runner.batcher.plans[form] = plan
            batchable.update(example.name for example in alike)
            runner.notes += [] if runner.settings.pad else _padding_advice(runner, alike, plan)
    return batchable


def usual_batch_sizes(batch_size: int) -> list[int]:
    """The numbers of requests in a pass that are tried before the first caller comes."""
    sizes = range(2, batch_size)
    return [*(n for n in sizes if n <= _EVERY_BATCH_SIZE_UP_TO or not n & (n - 1)), batch_size]


def _why_not_examined(runner: Runner) -> str | None:
    settings = runner.settings
    if settings.batching == "never":
        return "the setting batching says so"
    if not runner.examples:
        return "there is no example to show that batching is safe"
    if runner.swaps_state:
        return "each has its own state, which the model holds. Declared state can share a pass"
    if reason := _data_between_hooks(runner):
        return reason
    if settings.batching == "always":
        return None
    if settings.method == "generate" and hugging_face.is_pretrained(runner.handler.model):
        return "generate pads each answer to the longest in its batch"
    if isinstance(runner.loaded, AotModel):
        return f"what compiled code does with the rows cannot be watched. {OVERRULE}"
    if any("prim::tolist" in str(graph) for graph in runner.reach().script_graphs()):
        return f"what TorchScript does with the result of tolist() cannot be watched. {OVERRULE}"
    return None


def _data_between_hooks(runner: Runner) -> str | None:
    """Look at the hooks' code, and then at what they write while they run one request."""
    sharing = Sharing(runner.state.hooks, runner.handler.device)
    if obstacle := sharing.obstacle():
        return obstacle
    changes: dict[str, list[str]] = {}
    if runner.own_hooks & {"prepare", "finish"}:
        with contextlib.suppress(Exception):  # the request may be invalid
            value, _ = runner.intake.admit(decode(other_request(runner)))
            sharing.begin()
            prepared = runner.prepared(copy.deepcopy(value))
            changes["prepare"] = sharing.changes(after_prepare=True)
            output = runner.forward(prepared)
            changes["forward"] = sharing.changes()
            runner.finished(output, value)
    for hook, places in changes.items():
        if places:
            finding = f"{hook} keeps data in {listed(places, 3)}, which another hook can read"
            return f"{finding}. {PASS_DATA_ON}"
    return None


def _with_sizes(
    runner: Runner, by_form: dict[Hashable, list[_Example]], found: list[Verdict], batch_size: int
) -> list[Verdict]:
    """Have each plan's sizes checked as they come, and examine those of the examples now."""
    undisturbed = _Undisturbed(runner)
    examiner = Examiner(runner.forward, undisturbed, runner.notes.append)
    rules = trials.Rules(batch_size, compare=True, example_rows_only=runner.bad_index_is_fatal)
    completed = []
    for (form, alike), (text, plan, known) in zip(by_form.items(), found):
        if plan:
            sizes = Sizes(plan, alike[0].prepared, rules, examiner, known or {})
            runner.batcher.sizes[form] = sizes
            if known is None:
                with examiner.starting():
                    _examine_usual_sizes(sizes, plan, alike, batch_size)
            known = sizes.to_plain()
        completed.append(Verdict(text, plan, known))
    undisturbed.forget()
    examiner.report = runner.events.warn
    keeps_compiled = dispatch.KEEPS_COMPILED or not runner.compiles()
    examiner.is_enabled = runner.passes_can_be_undone and keeps_compiled
    return completed


def _examine_usual_sizes(sizes: Sizes, plan: Plan, alike: list[_Example], batch_size: int) -> None:
    examples = [each.prepared for each in alike if plan.join_key(each.prepared) is not None]
    for example in examples[: trials.MAX_SHAPES]:
        if plan.padding:
            sizes.may_pad(example)
        for count in usual_batch_sizes(batch_size):
            fits = count * plan.extent(example).rows <= (plan.max_rows or 0)
            if not fits or not sizes.may_join([example] * count):
                break


class _Undisturbed:
    """Trials must leave no trace for later callers, compile nothing, and not ruin the device."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._state: State | None = None

    def forget(self) -> None:
        """Call when the model may be replaced."""
        self._state = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        runner = self._runner
        # A snapshot takes longer than most trials, so it is kept for as long as it is true.
        if self._state is None or self._state.changes():
            self._state = State(runner.state.hooks()["forward"].places.values(), "quick")
        with contextlib.ExitStack() as stack:
            stack.callback(self._state.restore, partly=True)
            stack.enter_context(dispatch.uncompiled())
            stack.enter_context(runner.transfer.unpinned())
            if runner.bad_index_is_fatal:
                stack.enter_context(indices.checked())
                stack.enter_context(without_tf32())
            yield


def _examine_all(
    runner: Runner, forms: list[list[_Example]], batch_size: int, facts: dict[str, Any]
) -> list[Verdict]:
    rules = trials.Rules(batch_size, compare=runner.settings.batching == "auto")
    if not runner.bad_index_is_fatal:
        return [_examine(runner, alike, rules, _fills(runner, alike[0])) for alike in forms]
    # A verdict from the CPU also used random values. It applies whatever the libraries' versions.
    same = {name: facts[name] for name in (_SETTINGS, _EXAMPLES, *_EXAMINATION)} | {_DEVICE: "cpu"}
    on_cpu = verdicts.stored(runner.folder / BATCHING_FILE, 0, same)
    earlier = itertools.repeat(None) if isinstance(on_cpu, str) else on_cpu
    with indices.checked(), without_tf32():
        found = [_examine_rows(runner, alike, rules, cpu) for alike, cpu in zip(forms, earlier)]
    runner.transfer.wait()
    return found


def _examine_rows(
    runner: Runner, alike: list[_Example], rules: trials.Rules, on_cpu: Verdict | None
) -> Verdict:
    """Examine with the examples' own rows only, as a random value could be a bad index.

    Those trials are weaker than the CPU's, so they never allow what the CPU's verdict refused.
    """
    cpu_plan = on_cpu.plan if on_cpu else None
    if on_cpu and not cpu_plan:
        return on_cpu
    fills = _fills(runner, alike[0])
    tensors = shaped_tensors(alike[0].prepared)
    why = ""
    if cpu_plan and not cpu_plan.padding:
        why = "padding did not hold on the CPU"
    elif not on_cpu and rules.compare and any(tensors[path].is_floating_point() for path in fills):
        why = f"padded floats can only be checked with random values, so {trials.PACK_ON_CPU}"
    is_onnx = any(isinstance(model, OnnxModel) for model in (runner.loaded, runner.handler.model))
    rules = rules._replace(example_rows_only=True, cpu_plan=cpu_plan, is_onnx=is_onnx)
    text, plan, _ = _examine(runner, alike, rules, {} if why else fills)
    is_unpadded = plan and fills and why
    return Verdict(f"{text}, but only at equal lengths: {why}" if is_unpadded else text, plan)


def _examine(
    runner: Runner, alike: list[_Example], rules: trials.Rules, fills: dict[trees.Path, float]
) -> Verdict:
    prepared = [example.prepared for example in alike]
    return decide(prepared, runner.forward, _named_batch_axes(runner, alike[0]), fills, rules)


def _fills(runner: Runner, example: _Example) -> dict[trees.Path, float]:
    pad = runner.settings.pad
    return {path: pad[key] for key in pad for path in _paths_named(runner, example, key)}


def _facts(runner: Runner, by_form: dict[Hashable, list[_Example]]) -> dict[str, Any]:
    """What a stored verdict depends on. A worker reuses the verdict only if all of it matches."""

    def digest(value: object) -> str:
        return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]

    def outline(example: _Example) -> Any:
        return trees.map_leaves(
            example.prepared,
            lambda _, x: (x.dtype, x.shape) if torch.is_tensor(x) else type(x).__name__,
        )

    # Record only the libraries that the model uses: others may be imported in just one process.
    used = {type(layer).__module__.partition(".")[0] for layer in runner.layers()}
    used |= {"torch", "onnxruntime"}
    return {
        "version of tensorferry": __version__,
        **_EXAMINATION,
        **{
            f"version of {name}": str(sys.modules[name].__version__)
            for name in _LIBRARIES
            if name in used and name in sys.modules
        },
        _DEVICE: runner.handler.device.type,
        _SETTINGS: digest(runner.settings),
        _EXAMPLES: digest([list(map(outline, alike)) for alike in by_form.values()]),
    }


def _check_pad(runner: Runner, examples: list[_Example]) -> None:
    for key in runner.settings.pad:
        if not any(_paths_named(runner, example, key) for example in examples):
            known = [
                name for example in examples for name in _tensor_names(runner, example).values()
            ]
            hint = suggestion(key, known)
            raise Error(f'setting "pad": the model gets no tensor named {quoted(key)}{hint}')


def _padding_advice(runner: Runner, alike: list[_Example], plan: Plan) -> list[str]:
    """Suggest `pad` if lengths seem to vary along exactly one axis.

    That is so if the examples differ along it, or if it is free in a declared or an integer input.
    """
    each = [shaped_tensors(example.prepared) for example in alike]
    varying = {
        (path, axis)
        for path, rows_axis in plan.axes.items()
        for axis, sizes in enumerate(zip(*(tensors[path].shape for tensors in each)))
        if axis != rows_axis and len(set(sizes)) > 1
    }
    if not varying and "prepare" not in runner.own_hooks:
        intake = runner.intake
        first = alike[0]
        groups = free_axes(intake.signature.inputs, intake.inputs_of(first.value))
        free = (place for label, places in groups.items() if label != BATCH for place in places)
        names = list(intake.signature.inputs)
        varying = {(path_in(first.prepared, names, path) or (), axis) for path, axis in free}
        are_tokens = any(not each[0][p].is_floating_point() for p, _ in varying if p in each[0])
        is_declared = not intake.signature.sizes_are_guessed
        varying = varying if are_tokens or is_declared else set()
    if len({axis for _, axis in varying}) != 1:
        return []
    paths = {path for path, _ in varying}
    fills = {name: 0 for path, name in _tensor_names(runner, alike[0]).items() if path in paths}
    return [
        "batching: only requests of equal length share a pass. If lengths vary, give the value "
        f"to pad each input with, as in pad={fills}"
    ]


def _named_batch_axes(runner: Runner, example: _Example) -> Axes:
    intake = runner.intake
    if "prepare" in runner.own_hooks or intake.signature.sizes_are_guessed:
        return {}
    named = free_axes(intake.signature.inputs, intake.inputs_of(example.value)).get(BATCH, [])
    placed = {path_in(example.prepared, list(intake.signature.inputs), p): a for p, a in named}
    return {path: placed[path] for path in shaped_tensors(example.prepared) if path in placed}


def _paths_named(runner: Runner, example: _Example, name: str) -> list[trees.Path]:
    return [path for path, found in _tensor_names(runner, example).items() if found == name]


def _tensor_names(runner: Runner, example: _Example) -> dict[trees.Path, str]:
    """What the user calls each tensor in the model's input, such as `mask` or `batch.ids`."""
    prepares = "prepare" in runner.own_hooks
    names = list((runner.callee() if prepares else runner.intake.signature).inputs)
    prepared = example.prepared
    found = {}
    for path in shaped_tensors(prepared):
        position, *rest = path if isinstance(prepared, (dict, tuple)) else (0, *path)
        is_named = isinstance(prepared, dict) or position >= len(names)
        found[path] = ".".join(map(str, [position if is_named else names[position], *rest]))
    return found
