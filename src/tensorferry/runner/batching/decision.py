"""Chooses a plan for batching the requests of one form, if any plan passes the trials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorferry.runner.axes import Axes, batch_axis_candidates, shaped_tensors
from tensorferry.runner.batching import trials
from tensorferry.runner.batching.plan import Plan, Unbatchable
from tensorferry.runner.batching.verdicts import Verdict
from tensorferry.wire import trees

OVERRULE = "If you know that no row affects another, set batching: always"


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
