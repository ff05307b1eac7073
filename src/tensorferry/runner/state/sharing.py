"""The places through which one of a handler's hooks can hand data to another.

In a batch, `prepare` runs for every request before `finish` runs for any. So what a hook leaves in
such a place would reach the wrong request.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

import numpy as np
import torch

from tensorferry.runner.state.reach import CONTAINERS, Place, Reach, table_digest
from tensorferry.runner.state.snapshot import State, random_state

PASS_DATA_ON = "To batch them, have the hook return that data, or take it from finish's value"

_READS_CALLER = re.compile(r"\.(get_(all_)?request_|get_sequence_id|request_processor|call_model)")
_MAX_ITEMS = 50_000  # which take a few milliseconds to check, after each hook
_BYTES_PER_ITEM = 128
_ITEMS_PER_RECORD = 40


class Sharing:
    """`hooks` finds what each hook can reach at that moment, by the hook's name."""

    def __init__(self, hooks: Callable[[], dict[str, Reach]], device: torch.device) -> None:
        self._find_hooks = hooks
        self._device = device
        self._find()

    def obstacle(self) -> str | None:
        """What the hooks' code shows, even in branches that no example takes."""
        hooks = self._hooks
        for writer, reader in itertools.permutations(hooks, 2):
            for place in hooks[writer].written.values():
                if hooks[reader].includes(place):
                    finding = f"{writer} keeps data in {place.label}, which {reader} can read"
                    return f"{finding}. {PASS_DATA_ON}"
        if about_one := sorted(filter(_READS_CALLER.search, hooks["forward"].expressions)):
            return f"forward uses {about_one[0]}, which is about one caller. Use it in prepare"
        if sum(map(_items_in, self._places)) > _MAX_ITEMS:
            return (
                f"two hooks use {max(self._places, key=_items_in).label}, which is too large to "
                "check for changes after each. If none changes it, make it read-only, as with "
                "types.MappingProxyType or an array's setflags(write=False)"
            )
        return None

    def begin(self) -> None:
        """Call before a batch, as the hooks of earlier requests may have left something."""
        if self._state.changes():
            self._find()
        # A seed that `prepare` sets is data for a later hook that draws random numbers.
        self._seeds = random_state(self._device) if "prepare" in self._hooks else State(())

    def changes(self, *, after_prepare: bool = False) -> list[str]:
        """The places that have been written to since `begin`."""
        return self._state.changes() + (self._seeds.changes() if after_prepare else [])

    def undo(self) -> None:
        self._state.restore(partly=True)

    def _find(self) -> None:
        self._hooks = self._find_hooks()
        shared = {
            key: place
            for one, other in itertools.permutations(self._hooks.values(), 2)
            for key, place in one.places.items()
            if other.includes(place)
        }
        self._places = list(shared.values())
        self._state = State(self._places, "quick")


def _items_in(place: Place) -> int:
    _, holder, name = place
    if name is None and isinstance(holder, np.ndarray) and holder.flags.writeable:
        return holder.nbytes // _BYTES_PER_ITEM
    if name is None and table_digest(holder) is not None:
        return len(holder) * _ITEMS_PER_RECORD
    return len(holder) if name is None and isinstance(holder, CONTAINERS) else 1
