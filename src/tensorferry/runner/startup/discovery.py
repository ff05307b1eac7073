"""Infers a signature from examples, by running the model on other sizes.

A trial can show that an axis is free, but never that it is fixed. So the result is marked as
guessed, and a request of another size still reaches the model.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorferry.runner import axes
from tensorferry.runner.axes import TensorAxis
from tensorferry.wire import trees
from tensorferry.wire.header import BARE_NAME
from tensorferry.wire.signature import BATCH, Signature, Size, Spec, spec_of

Inputs = dict[str, Any]
Run = Callable[[Inputs], Any]  # runs the model


def guess_inputs(known: Signature, examples: Sequence[Inputs], run: Run, resize: bool) -> Signature:
    """Fill in the specs that `known` leaves blank.

    Without `resize`, the only trial repeats the example's rows. Removing rows is unsafe there,
    because another input may hold an index of a removed row.
    """
    first = examples[0]
    free = _find_free_axes(first, run, resize)
    inputs = dict(known.inputs)
    for name in dict.fromkeys(name for example in examples for name in example):
        specs = [spec_of(example[name]) for example in examples if name in example]
        if name in first:
            specs[0] = axes.spec_with_free_axes(first[name], (name,), free)
        optional = len(specs) < len(examples) or (
            inputs.get(name, Spec(optional=True)).optional
            and _accepts(run, {key: item for key, item in first.items() if key != name})
        )
        inputs[name] = replace(_widest(specs), optional=optional)
    return replace(known, inputs=inputs, sizes_are_guessed=True)


def observe_outputs(
    signature: Signature, answered: Sequence[tuple[Inputs, Any]], run: Run, resize: bool
) -> dict[str, Spec]:
    """Infer the outputs' specs from the examples' replies, and by resizing each free axis."""
    first = answered[0][0]
    trials = list(answered)
    # An output's size may also depend on the contents of a JPEG or a string, which no trial varies.
    all_varied = not any(isinstance(leaf, (bytes, str)) for leaf in trees.leaves(first).values())
    for label, places in axes.free_axes(signature.inputs, first).items():
        trial = _other_size(first, places, run, resize) if resize or label == BATCH else None
        trials += [trial] if trial else []
        all_varied &= trial is not None

    sizes = [_named_sizes(signature, inputs) for inputs, _ in trials]
    replies = [
        spec_of(reply).parts if isinstance(reply, (dict, tuple)) else {BARE_NAME: spec_of(reply)}
        for _, reply in trials
    ]
    return _observed([reply or {} for reply in replies], sizes, all_varied)


def _find_free_axes(example: Inputs, run: Run, resize: bool) -> dict[TensorAxis, Size]:
    free: dict[TensorAxis, Size] = {}
    for candidate in axes.batch_axis_candidates(example):
        if _other_size(example, list(candidate.items()), run, resize):
            free = dict.fromkeys(candidate.items(), BATCH)
            break
    sizes = {
        (path, axis): size
        for path, tensor in axes.shaped_tensors(example).items()
        for axis, size in enumerate(tensor.shape)
    }
    for place, size in sizes.items():
        if place in free:
            continue
        if not resize or not size or _other_size(example, [place], run):
            free[place] = None
            continue
        # Some axes can only change together, as tokens and their mask do.
        alike = [other for other in sizes if sizes[other] == size and other not in free]
        if len(alike) > 1 and _other_size(example, alike, run):
            name = f"dim{place[1]}"
            free |= dict.fromkeys(alike, f"{name}_{len(free)}" if name in free.values() else name)
    return free


def _other_size(
    example: Inputs, places: list[TensorAxis], run: Run, resize: bool = True
) -> tuple[Inputs, Any] | None:
    """Resize those axes until the model accepts a size. Returns those inputs and their reply."""
    size = axes.size_at(example, places)
    # A size of 1 would pass by broadcasting, which shows nothing.
    for other in dict.fromkeys([size // 2, size * 2, size - 1, size + 1] if resize else [size * 2]):
        if other > 1 and other != size:
            with contextlib.suppress(Exception):
                changed = axes.with_size(example, places, other)
                return changed, run(changed)
    return None


def _accepts(run: Run, inputs: Inputs) -> bool:
    with contextlib.suppress(Exception):
        run(inputs)
        return True
    return False


def _widest(specs: list[Spec]) -> Spec:
    """A spec that accepts whatever any of these does. Only the first may have free axes."""
    first = specs[0]
    if any(spec.dtype != first.dtype for spec in specs):
        return Spec()
    if first.parts is not None:
        parts = [spec.parts or {} for spec in specs]
        if any(part.keys() != first.parts.keys() for part in parts):
            return Spec(first.dtype)
        return Spec(first.dtype, parts={k: _widest([p[k] for p in parts]) for k in first.parts})
    shapes = [spec.shape or () for spec in specs]
    if first.shape is None or len(set(map(len, shapes))) > 1:
        return Spec(first.dtype)
    columns = zip(*shapes)
    shape = (None if isinstance(c[0], int) and len(set(c)) > 1 else c[0] for c in columns)
    return Spec(first.dtype, tuple(shape))


def _named_sizes(signature: Signature, inputs: Inputs) -> dict[str, int]:
    free = axes.free_axes(signature.inputs, inputs)
    return {
        name: axes.size_at(inputs, places) for name, places in free.items() if isinstance(name, str)
    }


def _observed(
    replies: Sequence[Mapping[str, Spec]], sizes: Sequence[Mapping[str, int]], all_varied: bool
) -> dict[str, Spec]:
    def label(seen: tuple[Size, ...]) -> Size:
        if len(set(seen)) == 1:
            return seen[0] if all_varied else None
        follows = (n for n in sizes[0] if seen == tuple(trial.get(n) for trial in sizes))
        return next(follows, None)

    outputs = {}
    for name in replies[0]:
        specs = [reply[name] for reply in replies if name in reply]
        spec = _widest(specs)
        if spec.parts is not None:
            spec = replace(spec, parts=_observed([s.parts or {} for s in specs], sizes, all_varied))
        elif spec.shape is not None:
            columns = zip(*(s.shape or () for s in specs))
            spec = replace(spec, shape=tuple(map(label, columns)))
        outputs[name] = replace(spec, optional=len(specs) < len(replies))
    return outputs
