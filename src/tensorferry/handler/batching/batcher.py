"""Decides at load time what may share a pass, and groups each batch accordingly."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorferry.handler import trees
from tensorferry.handler.batching import proof
from tensorferry.handler.batching.layout import Unbatchable
from tensorferry.handler.batching.plan import Plan, form_of
from tensorferry.handler.job import Job


class Group(NamedTuple):
    jobs: list[Job]
    plan: Plan | None = None


class Batcher:
    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan | None] = {}

    def knows(self, example: Any) -> bool:
        return form_of(example) in self._plans

    def plan_for(self, value: Any) -> Plan | None:
        return self._plans.get(form_of(value))

    def study(
        self,
        example: Any,
        run: proof.Run,
        named_axes: trees.Axes,
        fills: Mapping[trees.Path, float],
        **how: bool,
    ) -> str:
        """Try to prove inputs of this example's form safe. Returns the verdict, for the log."""
        self._plans[form_of(example)] = None
        complete = named_axes and named_axes.keys() == trees.shaped_tensors(example).keys()
        candidates = [named_axes] if complete else trees.batch_axis_candidates(example)
        plan, reason = _first_proven([Plan(axes) for axes in candidates], example, run, how)
        if plan is None:
            return f"run alone: {reason or 'their tensors have no batch axis in common'}"

        verdict = "share a pass: " + (
            "joined and single runs agree" if how["compare"] else "the setting batching says so"
        )
        if fills:
            padded = [plan._replace(padding=p) for p in proof.paddings(example, plan.axes, fills)]
            better, reason = _first_proven(padded, example, run, how)
            plan = better or plan
            verdict += (
                f", also when padded along axis {better.padding.axis}"
                if better and better.padding
                else f", but only at equal lengths. With padding, {reason or 'no axis fits'}"
            )
        self._plans[form_of(example)] = plan
        return verdict

    def groups(self, jobs: Sequence[Job]) -> list[Group]:
        if len(jobs) < 2 or not any(self._plans.values()):
            return [Group([job]) for job in jobs]
        groups: dict[Hashable, Group] = {}
        for job in jobs:
            key: Hashable = job
            plan = None
            with contextlib.suppress(Exception):  # then it runs alone, and fails alone if it must
                form = form_of(job.input)
                plan = self._plans.get(form)
                if plan and (fit := plan.fit(job.input)) is not None:
                    key = form, fit
            groups.setdefault(key, Group([], plan)).jobs.append(job)
        return list(groups.values())


def _first_proven(
    plans: list[Plan], example: Any, run: proof.Run, how: Mapping[str, bool]
) -> tuple[Plan | None, str | None]:
    """The first plan that holds, or else why the likeliest one does not."""
    reason = None
    for plan in plans:
        try:
            return proof.prove(example, plan, run, **how), None
        except Unbatchable as error:
            reason = reason or str(error)
    return None, reason
