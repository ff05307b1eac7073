"""Divides a batch of requests into the groups that share a pass."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tensorferry.runner.batching.plan import Extent, Plan, form_of
from tensorferry.runner.batching.sizes import Sizes
from tensorferry.runner.request import Request

# A request is batched with a longer one only if its padding costs less than a separate pass. That
# is assumed for up to this many padded positions, or for this fraction of the longer length.
_MAX_PADDING_ON_CPU = 16
_MAX_PADDING_ON_GPU = 512
_MAX_PADDING_FRACTION = 1 / 16


class Group(NamedTuple):
    requests: list[Request]
    plan: Plan | None = None
    sizes: Sizes | None = None  # None if the plan is used without a check


class Batcher:
    def __init__(self, *, on_cpu: bool) -> None:
        self.plans: dict[Hashable, Plan] = {}  # by the form of the input
        self.sizes: dict[Hashable, Sizes] = {}  # likewise
        self.keyword_order_matters = False  # true for a model that takes **kwargs
        self._max_padding = _MAX_PADDING_ON_CPU if on_cpu else _MAX_PADDING_ON_GPU

    def groups(self, requests: Sequence[Request]) -> list[Group]:
        """This may run the model, to examine sizes that are new."""
        alike: dict[Hashable, Group] = {}
        for request in requests:
            key: Hashable = request
            form = plan = None
            with contextlib.suppress(Exception):  # on any error here, the request runs alone
                form = form_of(request.input)
                plan = self.plans.get(form)
                may_fail = request.alone or request.range_warning  # which would fail the others
                if plan and not may_fail and (join_key := plan.join_key(request.input)) is not None:
                    ordered = self.keyword_order_matters and isinstance(request.input, dict)
                    key = form, join_key, tuple(request.input) if ordered else None
            alike.setdefault(key, Group([], plan, self.sizes.get(form))).requests.append(request)
        deadline = min((request.deadline for request in requests), default=math.inf)
        parts = [part for group in alike.values() for part in self._divided(group)]
        return [group for part in parts for group in _examined(part, deadline, self._max_padding)]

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
        yield from (group._replace(requests=part) for part in parts)

    def _has_room(self, members: list[Extent], new: Extent, plan: Plan) -> bool:
        """The first member is the longest."""
        if plan.max_rows and sum(member.rows for member in members) + new.rows > plan.max_rows:
            return False
        longest = members[0].length or 0
        padding = new.rows * (longest - (new.length or 0))
        return padding <= max(self._max_padding, longest * _MAX_PADDING_FRACTION)


def _examined(group: Group, deadline: float, pass_length: int) -> Iterator[Group]:
    """Split off the requests whose sizes are not known to be safe together."""
    requests, plan, sizes = group
    if plan is None or sizes is None or len(requests) == 1:
        yield group
        return
    by_length: dict[int | None, list[Request]] = {}
    for request in requests:
        if plan.padding and not sizes.is_worth_a_trial(request.input, pass_length):
            yield Group([request])
            continue
        may_pad = plan.padding is None or sizes.may_pad(request.input, deadline)
        length = None if may_pad else plan.extent(request.input).length
        by_length.setdefault(length, []).append(request)
    for part in by_length.values():
        if len(part) > 1 and sizes.may_join([request.input for request in part], deadline):
            yield group._replace(requests=part)
        else:
            yield from (Group([request]) for request in part)
