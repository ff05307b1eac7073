"""Decides at load time what may share a pass, and groups each batch accordingly."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorferry.runner.axes import Axes, batch_axis_candidates, shaped_tensors
from tensorferry.runner.batching import proof
from tensorferry.runner.batching.plan import Plan, Unbatchable, form_of
from tensorferry.runner.request import Request
from tensorferry.wire import trees


class Group(NamedTuple):
    requests: list[Request]
    plan: Plan | None = None


class Batcher:
    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}
        self.keyword_order_matters = False  # it does to a model that takes **kwargs

    def plan_for(self, value: Any) -> Plan | None:
        return self._plans.get(form_of(value))

    def study(
        self,
        examples: Sequence[Any],
        run: proof.Run,
        named_axes: Axes,
        fills: Mapping[trees.Path, float],
        rules: proof.Rules,
    ) -> str:
        """Try whether inputs of these examples' one form are safe. Returns the verdict."""
        example = examples[0]
        complete = named_axes and named_axes.keys() == shaped_tensors(example).keys()
        candidates = [named_axes] if complete else batch_axis_candidates(example)
        proven, reason = _first_proven([Plan(axes) for axes in candidates], examples, run, rules)
        if proven is None:
            return f"run alone: {reason or 'their tensors have no batch axis in common'}"

        plan = proven.plan
        verdict = "share a pass: " + (
            f"joined and single runs agree (tried: {', '.join(proven.tried)})"
            if rules.compare
            else "the setting batching says so"
        )
        if fills:
            padded = [Plan(plan.axes, p) for p in proof.paddings(example, plan.axes, fills)]
            better, reason = _first_proven(padded, examples, run, rules)
            plan = better.plan if better else plan
            verdict += (
                f", also when padded along axis {plan.padding.axis}"
                if plan.padding
                else f", but only at equal lengths. With padding, {reason or 'no axis fits'}"
            )
        self._plans[form_of(example)] = plan
        return verdict

    def groups(self, requests: Sequence[Request]) -> list[Group]:
        if len(requests) < 2 or not self._plans:
            return [Group([request]) for request in requests]
        groups: dict[Hashable, Group] = {}
        for request in requests:
            key: Hashable = request
            plan = None
            with contextlib.suppress(Exception):  # then it runs alone, and fails alone if it must
                form = form_of(request.input)
                plan = self._plans.get(form)
                if plan and (fit := plan.fit(request.input)) is not None:
                    ordered = self.keyword_order_matters and isinstance(request.input, dict)
                    key = form, fit, tuple(request.input) if ordered else None
            groups.setdefault(key, Group([], plan)).requests.append(request)
        return list(groups.values())


def _first_proven(
    plans: list[Plan], examples: Sequence[Any], run: proof.Run, rules: proof.Rules
) -> tuple[proof.Proven | None, str | None]:
    """The first plan that holds, or else why the likeliest one does not."""
    reason = None
    for plan in plans:
        try:
            return proof.prove(examples, plan, run, rules), None
        except Unbatchable as error:
            reason = reason or str(error)
    return None, reason
