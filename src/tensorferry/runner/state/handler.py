"""The places that a whole handler can reach, and those that each of its hooks can."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Set
from typing import Any

from tensorferry.runner.state.parts import Depth
from tensorferry.runner.state.reach import CHANNELS, Place, Reach
from tensorferry.runner.state.snapshot import State


class HandlerState:
    def __init__(self, handler: Any, own_hooks: Set[str]) -> None:
        self._handler = handler
        self._own_hooks = own_hooks

    def reach(self, *others: Any) -> Reach:
        return self._reach({"self": self._handler, "the model": others})

    def snapshot(self, depth: Depth = "usual") -> State:
        """All that the handler can reach, except what its own threads write to as they go."""
        targets = (vars(thread).get("_target") or thread.run for thread in threading.enumerate())
        threads = self._reach({"a thread": list(targets)})
        channels = (k for k, place in threads.places.items() if isinstance(place.holder, CHANNELS))
        return State(self.reach().places.values(), depth, [*threads.written, *channels])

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
