"""Divides a batch of requests into the groups that share a pass."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tensorferry.runner.batching.plan import Extent, Plan, form_of
from tensorferry.runner.request import Request

# A request joins a longer one only if its padding costs less than the pass that it saves. That is
# taken to be so up to this many positions, or up to this share of the length for long inputs.
_SPARE_ON_CPU = 16
_SPARE_ON_GPU = 512
_SPARE_SHARE = 1 / 16


class Group(NamedTuple):
    requests: list[Request]
    plan: Plan | None = None


class Batcher:
    def __init__(self, *, on_cpu: bool) -> None:
        self.plans: dict[Hashable, Plan] = {}  # by the form of the input
        self.keyword_order_matters = False  # it does to a model that takes **kwargs
        self._spare = _SPARE_ON_CPU if on_cpu else _SPARE_ON_GPU

    def groups(self, requests: Sequence[Request]) -> list[Group]:
        if len(requests) < 2 or not self.plans:
            return [Group([request]) for request in requests]
        alike: dict[Hashable, Group] = {}
        for request in requests:
            key: Hashable = request
            plan = None
            with contextlib.suppress(Exception):  # then it runs alone, and fails alone if it must
                form = form_of(request.input)
                plan = self.plans.get(form)
                may_fail = request.alone or request.range_warning  # and its pass with it
                if plan and not may_fail and (fit := plan.fit(request.input)) is not None:
                    ordered = self.keyword_order_matters and isinstance(request.input, dict)
                    key = form, fit, tuple(request.input) if ordered else None
            alike.setdefault(key, Group([], plan)).requests.append(request)
        return [part for group in alike.values() for part in self._divided(group)]

    def _divided(self, group: Group) -> Iterator[Group]:
        """Into parts of similar length, and of no more rows than were examined."""
        plan = group.plan
        if plan is None or len(group.requests) == 1:
            yield group
            return
        extents = {request: plan.extent(request.input) for request in group.requests}
        parts: list[list[Request]] = []
        for request in sorted(extents, key=lambda request: -(extents[request].length or 0)):
            fitting = (
                part
                for part in reversed(parts)
                if self._has_room([extents[member] for member in part], extents[request], plan)
            )
            if part := next(fitting, None):
                part.append(request)
            else:
                parts.append([request])
        yield from (Group(part, plan) for part in parts)

    def _has_room(self, members: list[Extent], new: Extent, plan: Plan) -> bool:
        """The first member is the longest."""
        if plan.max_rows and sum(member.rows for member in members) + new.rows > plan.max_rows:
            return False
        longest = members[0].length or 0
        padding = new.rows * (longest - (new.length or 0))
        return padding <= max(self._spare, longest * _SPARE_SHARE)
