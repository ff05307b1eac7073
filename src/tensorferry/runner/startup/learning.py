"""Chooses the places that a session carries, and learns what they hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorferry.errors import quoted
from tensorferry.runner.core import Runner
from tensorferry.runner.sessions.found import Found
from tensorferry.runner.sessions.frozen import CannotCarry, Codec, form_of
from tensorferry.runner.sessions.slots import Slot, slots_for
from tensorferry.runner.state.reach import ABSENT, Place, Reach, member_of
from tensorferry.torch_internals import MODULE_TABLES

_MAX_IDLE_BYTES = 2**16  # of values that a session carries, though they seem to stay as they are


def assigned_by_code(runner: Runner, reach: Reach) -> list[Place]:
    """What the user's code writes to during a call, even in branches that no example takes."""
    hooks = runner.own_hooks & {"prepare", "forward", "finish"}
    methods = [getattr(runner.handler, name) for name in sorted(hooks)]
    own = (layer for layer in reach.layers() if reach.is_own_class(type(layer)))
    methods += (getattr(layer, "forward", None) for layer in own)
    model = runner.handler.model
    methods.append(getattr(model, runner.settings.method or "__call__", model))
    code = runner.state.reach_of(methods)
    # An assignment to a module's buffer or parameter goes to one of its tables.
    tables = {id(vars(layer).get(name)) for layer in reach.layers() for name in MODULE_TABLES}
    in_tables = {
        (place.label, place.name): place
        for place in code.places.values()
        if id(place.holder) in tables and member_of(place.holder, place.name) is not ABSENT
    }
    return [in_tables.get((each.label, each.name), each) for each in code.written.values()]


class Learner:
    """Watches the slots while the examples run, and drops those that cannot be carried."""

    def __init__(self, runner: Runner, reach: Reach, changed: Sequence[Place]) -> None:
        slots, others = slots_for([*changed, *assigned_by_code(runner, reach)], reach)
        classes = (place.holder for place in reach.places.values())
        self._codec = Codec(runner.handler.device, (c for c in classes if isinstance(c, type)))
        self._forms: dict[Slot, set[object]] = {slot: set() for slot in slots}
        self.left_out = [f"{quoted(p.label)} is a {type(p.holder).__name__}" for p in others]
        self._largest = 0
        self._seen_to_change: set[Slot] = set()
        self._firsts: dict[Slot, object] = {}
        self.look()

    def look(self) -> None:
        size = 0
        for slot in list(self._forms):
            try:
                [node] = self._codec.freeze([slot.get()])
            except CannotCarry as what:
                self.left_out.append(f"{quoted(slot.label)} holds {what}")
                del self._forms[slot]
                continue
            size += sum(_sizes_in(node))
            self._forms[slot].add(form_of(node))
            if self._firsts.setdefault(slot, node) != node:
                self._seen_to_change.add(slot)
        self._largest = max(self._largest, size)

    def found(self) -> Found:
        """Call it while the model is as it was loaded."""
        forms = [seen if s in self._seen_to_change else set() for s, seen in self._forms.items()]
        found = Found(list(self._forms), self._codec, forms)
        self._codec.is_learning = False
        return found

    def if_harmless(self, *, any_size: bool = False) -> Found | None:
        """Carrying only a part of what a model sets up on its first call could break it."""
        fits = any_size or self._largest <= _MAX_IDLE_BYTES
        return self.found() if self._forms and not self.left_out and fits else None


def _sizes_in(node: object) -> Iterator[int]:
    if isinstance(node, (list, tuple)):
        for part in node:
            yield from _sizes_in(part)
    else:
        yield len(node) if isinstance(node, (bytes, str)) else 8
