"""Saves some places, finds what has changed in them, and puts them back."""

from __future__ import annotations

import collections
import operator
import tempfile
import threading
from collections.abc import Iterable, Mapping, Set
from itertools import chain
from typing import Any

import numpy as np
import torch

from tensorferry.runner.state.parts import Depth, Members, Part, is_plain, parts_of
from tensorferry.runner.state.reach import CHANNELS, CONTAINERS, Key, Place, Reach


class State:
    """A snapshot. Everything is restored in place, as compiled code may hold a reference to it.

    A "complete" one also saves large tensors, in a temporary file. A "quick" one is cheap enough to
    check for each request: it trusts torch to count the writes to parameters and large tensors.
    """

    def __init__(
        self, places: Iterable[Place], depth: Depth = "usual", ignored: Iterable[Key] = ()
    ) -> None:
        file = tempfile.TemporaryFile() if depth == "complete" else None  # noqa: SIM115
        names: dict[int, set[str | None]] = collections.defaultdict(set)
        for holder_id, name in ignored:
            names[holder_id].add(name)
        self._plain: list[Part] = []
        self._others: list[Part] = []
        holders = []
        for place in places:
            if place.name in (skipped := names.get(id(place.holder), set())):
                continue
            parts = parts_of(place, depth, file, skipped)
            if is_plain(place):
                holders.append(place.holder)
                self._plain += parts
            else:
                self._others += parts
        self._scan = _Scan(holders)

    def changes(self) -> list[str]:
        """The labels of what differs from the snapshot."""
        return list(dict.fromkeys(place.label for place in self.changed_places()))

    def changed_places(self) -> list[Place]:
        return [place for part in self._changed() for place in part.changes()]

    @torch.inference_mode()
    def restore(self, *, partly: bool = False) -> bool:
        """Returns False if a change cannot be undone. The others then stay too, unless `partly`.

        A model may set itself up on its first call, as by merging weights and noting that it has.
        Undoing only a part of that would break it.
        """
        changed = self._changed()
        is_possible = all(part.can_restore for part in changed)
        if changed and (is_possible or partly):
            # A member that has been replaced by a copy of its changed self looks unchanged.
            members = [part for part in self._plain + self._others if isinstance(part, Members)]
            for part in dict.fromkeys([*changed, *members]):
                if part.can_restore:
                    part.restore()
        return is_possible

    def _changed(self) -> list[Part]:
        parts = self._others if self._scan.finds_the_same() else self._plain + self._others
        return [part for part in parts if part.changes()]


class _Scan:
    """Looks at thousands of containers in one step, which is far faster than asking each part."""

    def __init__(self, holders: list[Any]) -> None:
        self._holders = holders
        self._containers = [holder for holder in holders if isinstance(holder, CONTAINERS)]
        self._dicts = [holder for holder in holders if isinstance(holder, dict)]
        self._sizes = list(map(len, self._containers))
        self._items = self._read()

    def finds_the_same(self) -> bool:
        same_sizes = self._sizes == list(map(len, self._containers))
        return same_sizes and all(map(operator.is_, self._items, self._read()))

    def _read(self) -> list[Any]:
        keys = chain.from_iterable(self._containers)
        values = chain.from_iterable(map(dict.values, self._dicts))
        return list(chain(map(type, self._holders), keys, values))


def random_state(device: torch.device) -> State:
    """The generators that torch and NumPy use by default."""
    generators = [torch.default_generator, np.random.random.__self__]  # type: ignore[attr-defined]
    if device.type == "cuda":
        generators += torch.cuda.default_generators
    return State(Place("the state of a random generator", each) for each in generators)


class HandlerState:
    """The places that a whole handler can reach, and those that each of its hooks can."""

    def __init__(self, handler: Any, own_hooks: Set[str]) -> None:
        self._handler = handler
        self._own_hooks = own_hooks
        self.swapped: list[Key] = []  # objects whose contents each call's session supplies

    def reach(self, *others: Any) -> Reach:
        """Without what is `swapped`, through which no call can affect another."""
        reach = self._reach({"self": self._handler, "the model": others})
        for key in self.swapped:
            reach.places.pop(key, None)
        return reach

    def reach_of(self, methods: Iterable[Any]) -> Reach:
        return self._reach({"self": list(methods)})

    def snapshot(self, depth: Depth = "usual", ignored: Iterable[Key] = ()) -> State:
        """All that the handler can reach, except what its own threads write to as they go."""
        targets = (vars(thread).get("_target") or thread.run for thread in threading.enumerate())
        threads = self._reach({"a thread": list(targets)})
        channels = (k for k, place in threads.places.items() if isinstance(place.holder, CHANNELS))
        return State(self.reach().places.values(), depth, [*threads.written, *channels, *ignored])

    def hooks(self) -> dict[str, Reach]:
        """What each hook can reach, if it does anything."""
        found = {
            name: self._reach({"self": getattr(self._handler, name)})
            for name in ("prepare", "forward", "finish")
            if name in self._own_hooks
        }
        if "forward" not in found:
            found["forward"] = self._reach({"self.model": self._handler.model})
            # Another hook may put another model there.
            found["forward"].add(Place("self.model", vars(self._handler), "model"))
        return found

    def _reach(self, roots: Mapping[str, Any]) -> Reach:
        packages = (kind.__module__.partition(".")[0] for kind in type(self._handler).__mro__)
        return Reach(roots, packages)
