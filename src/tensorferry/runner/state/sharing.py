"""The places through which one of a handler's hooks can hand data to another.

In a batch, `prepare` runs for every request before `finish` runs for any. So what a hook leaves in
such a place would reach the wrong request.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

from tensorferry.runner.state.reach import Reach
from tensorferry.runner.state.snapshot import State

_SETS_SEED = re.compile(r"\b((manual_|set_|random\.)seed|seed_everything|set_rng_state)")
_READS_CALLER = re.compile(r"\.(get_(all_)?request_|get_sequence_id|request_processor)")


class Sharing:
    """`hooks` finds what each hook can reach at that moment, by the hook's name."""

    def __init__(self, hooks: Callable[[], dict[str, Reach]] = dict) -> None:
        self._hooks = hooks
        self._find()

    def obstacle(self) -> str | None:
        """What the hooks' code shows, even in branches that no example takes."""
        hooks = self._hooks()
        for writer, reader in itertools.permutations(hooks, 2):
            for place in hooks[writer].written.values():
                if hooks[reader].includes(place):
                    return f"{writer} keeps data in {place.label}, which {reader} can read"
        for name, reach in hooks.items():
            for expression in sorted(reach.expressions):
                if name == "prepare" and _SETS_SEED.search(expression):
                    return f"prepare calls {expression}, which steers the later hooks"
                if name == "forward" and _READS_CALLER.search(expression):
                    return f"forward uses {expression}, which is about one caller"
        return None

    def begin(self) -> None:
        """Call before a batch, as the hooks of earlier requests may have left something."""
        if self._state.changes():
            self._find()

    def changes(self) -> list[str]:
        """The places that have been written to since `begin`."""
        return self._state.changes()

    def undo(self) -> None:
        self._state.restore(partly=True)

    def _find(self) -> None:
        pairs = itertools.permutations(self._hooks().values(), 2)
        places = {
            key: place
            for one, other in pairs
            for key, place in one.places.items()
            if other.includes(place)
        }
        self.is_empty = not places
        self._state = State(places.values(), "quick")
