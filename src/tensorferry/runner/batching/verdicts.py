"""Decides whether and how the requests of one form are batched, and stores that verdict.

A stored verdict is read only if the facts beside it match, and one of those is the examination's
version.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.runner.axes import Axes, batch_axis_candidates, shaped_tensors
from tensorferry.runner.batching import trials
from tensorferry.runner.batching.plan import Layout, Padding, Plan, TensorLayout, Unbatchable
from tensorferry.wire import trees

OVERRULE = "If you know that no row affects another, set batching: always"


class Verdict(NamedTuple):
    """Whether and how the requests of one form may be batched."""

    text: str
    plan: Plan | None = None  # None if such requests run alone
    sizes: dict[str, Any] | None = None  # those that have been examined, from `Sizes.to_plain`


def decide(
    examples: Sequence[Any],
    run: trials.Run,
    named_axes: Axes,
    fills: Mapping[trees.Path, float],
    rules: trials.Rules,
) -> Verdict:
    example = examples[0]
    complete = named_axes and named_axes.keys() == shaped_tensors(example).keys()
    candidates = [named_axes] if complete else list(batch_axis_candidates(example))
    paddings = ((axes, trials.paddings(example, axes, fills)) for axes in candidates if fills)
    padded = [Plan(axes, padding) for axes, found in paddings for padding in found]
    if cpu_plan := rules.cpu_plan:  # the trials on the CPU may have ruled out the other plans
        candidates = [cpu_plan.axes]
        padded = [Plan(cpu_plan.axes, cpu_plan.padding)] if cpu_plan.padding else []

    # A model that is safe with padding is safe without, so that need not be tried as well.
    plan, why_not_padded = _first_safe(padded, examples, run, rules)
    if plan is None:
        plan, reason = _first_safe([Plan(axes) for axes in candidates], examples, run, rules)
    if plan is None:
        advice = f". {OVERRULE}" if reason and rules.compare else ""
        return Verdict(f"run alone: {reason or 'their tensors have no common batch axis'}{advice}")

    text = "share a pass: the setting batching says so"
    if rules.compare:
        text = (
            f"share a pass of up to {plan.max_rows} rows: no operator combined different "
            "requests, and joined and single runs agree"
        )
    if plan.padding:
        text += f", also when padded along axis {plan.padding.axis}"
    elif fills:
        text += f", but only at equal lengths. With padding, {why_not_padded or 'no axis fits'}"
    return Verdict(text, plan)


def _first_safe(
    plans: list[Plan], examples: Sequence[Any], run: trials.Run, rules: trials.Rules
) -> tuple[Plan | None, str | None]:
    """The first plan that passes the trials, or else the reason why the first plan fails."""
    reason = None
    for plan in plans:
        try:
            return trials.examine(examples, plan, run, rules), None
        except Unbatchable as error:
            reason = reason or str(error)
    return None, reason


def to_plain(verdicts: Sequence[Verdict], batch_size: int, facts: Mapping[str, Any]) -> Any:
    """`facts` are what else the verdicts depend on: versions, the kind of device, settings."""
    plain = [
        {"text": text, **(_plan_to_plain(plan) if plan else {}), "sizes": sizes}
        for text, plan, sizes in verdicts
    ]
    return {**facts, "batch_size": batch_size, "verdicts": plain}


def stored(path: Path, batch_size: int, facts: Mapping[str, Any]) -> list[Verdict] | str:
    """The verdicts in the file if they apply to this worker, or else the reason why not."""
    if not path.exists():
        return "the archive holds no verdict"
    plain = json.loads(path.read_bytes())
    for name, here in facts.items():
        if plain.get(name) != here:
            return f"the archive's verdict is for another {name}"
    if plain["batch_size"] < batch_size:
        return "the archive's verdict is for a smaller batch size"
    return [
        Verdict(each["text"], _plan_from_plain(each) if "axes" in each else None, each["sizes"])
        for each in plain["verdicts"]
    ]


def _plan_to_plain(plan: Plan) -> dict[str, Any]:
    padding = plan.padding and [plan.padding.axis, list(plan.padding.fills.items())]
    return {
        "rows": plan.max_rows,
        "axes": list(plan.axes.items()),
        "padding": padding,
        "layout": _layout_to_plain(plan.layout),
        "masks": list(plan.masks),
    }


def _plan_from_plain(plain: Mapping[str, Any]) -> Plan:
    def by_path(pairs: list[Any]) -> dict[Any, Any]:
        return {tuple(path): item for path, item in pairs}

    padding = plain["padding"] and Padding(plain["padding"][0], by_path(plain["padding"][1]))
    layout = _layout_from_plain(plain["layout"])
    masks = frozenset(map(tuple, plain["masks"]))
    return Plan(by_path(plain["axes"]), padding, layout, plain["rows"], masks)


def _layout_to_plain(layout: Layout) -> Any:
    if isinstance(layout, dict):  # as pairs, because JSON allows only strings as keys
        return [[key, _layout_to_plain(part)] for key, part in layout.items()]
    return layout._asdict() if isinstance(layout, TensorLayout) else layout


def _layout_from_plain(plain: Any) -> Any:
    if isinstance(plain, list):
        return {key: _layout_from_plain(part) for key, part in plain}
    if isinstance(plain, dict):
        return TensorLayout(plain["rank"], plain["rows"], tuple(plain["lengths"]))
    return plain
