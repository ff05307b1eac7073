"""Divides a batch of requests into the groups that share a pass."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tensorferry.runner.batching.plan import Extent, Plan, form_of
from tensorferry.runner.request import Request

# A request is batched with a longer one only if its padding costs less than a separate pass. That
# is assumed for up to this many padded positions, or for this fraction of the longer length.
_MAX_PADDING_ON_CPU = 16
_MAX_PADDING_ON_GPU = 512
_MAX_PADDING_FRACTION = 1 / 16


class Group(NamedTuple):
    requests: list[Request]
    plan: Plan | None = None


class Batcher:
    def __init__(self, *, on_cpu: bool) -> None:
        self.plans: dict[Hashable, Plan] = {}  # by the form of the input
        self.keyword_order_matters = False  # true for a model that takes **kwargs
        self._max_padding = _MAX_PADDING_ON_CPU if on_cpu else _MAX_PADDING_ON_GPU

    def groups(self, requests: Sequence[Request]) -> list[Group]:
        if len(requests) < 2 or not self.plans:
            return [Group([request]) for request in requests]
        alike: dict[Hashable, Group] = {}
        for request in requests:
            key: Hashable = request
            plan = None
            with contextlib.suppress(Exception):  # on any error here, the request runs alone
                form = form_of(request.input)
                plan = self.plans.get(form)
                may_fail = request.alone or request.range_warning  # which would fail the others
                if plan and not may_fail and (join_key := plan.join_key(request.input)) is not None:
                    ordered = self.keyword_order_matters and isinstance(request.input, dict)
                    key = form, join_key, tuple(request.input) if ordered else None
            alike.setdefault(key, Group([], plan)).requests.append(request)
        return [part for group in alike.values() for part in self._divided(group)]

    def _divided(self, group: Group) -> Iterator[Group]:
        """Split a group into parts of similar length, each with no more rows than were examined."""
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
        return padding <= max(self._max_padding, longest * _MAX_PADDING_FRACTION)
