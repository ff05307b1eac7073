"""State that was found in the model or the handler: swapped in before a call, and out after it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from tensorferry.errors import InferenceError, quoted
from tensorferry.runner.sessions.frozen import CannotCarry, Codec, Node, form_of
from tensorferry.runner.sessions.slots import Contents, Slot


class Found:
    """Make it while the slots hold their first values. `forms` has what each was seen to hold."""

    def __init__(self, slots: Sequence[Slot], codec: Codec, forms: Sequence[set[object]]) -> None:
        self.labels = [slot.label for slot in slots]
        self._slots = slots
        self._codec = codec
        self._forms = forms
        self.changed_in_place = [slot.holder for slot in slots if isinstance(slot, Contents)]
        codec.fix(self.changed_in_place)
        self.first = self.freeze(self.read())

    def read(self) -> list[Any]:
        return [slot.get() for slot in self._slots]

    def write(self, values: Sequence[Any]) -> None:
        for slot, value in zip(self._slots, values):
            slot.set(value)

    def freeze(self, values: Sequence[Any]) -> list[Node]:
        try:
            return self._codec.freeze(values)
        except CannotCarry as what:
            label = next(at for at, value in zip(self.labels, values) if not self._fits(value))
            text = f"the call has left {what} in {quoted(label)}, which a session cannot carry"
            raise InferenceError(text) from None

    def thaw(self, nodes: Sequence[Node]) -> list[Any]:
        return self._codec.thaw(nodes)

    def check(self, nodes: Sequence[Node]) -> None:
        """Raises `ValueError` if a client's state is unlike what the model keeps."""
        if len(nodes) != len(self._slots):
            raise ValueError(f"expected {len(self._slots)} values, got {len(nodes)}")
        for label, forms, node in zip(self.labels, self._forms, nodes):
            form = form_of(node)
            if forms and node is not None and form not in {*forms, "fixed", "again", "known"}:
                raise ValueError(f"the model never keeps {quoted(form)} in {quoted(label)}")

    def _fits(self, value: Any) -> bool:
        with contextlib.suppress(CannotCarry):
            return bool(self._codec.freeze([value]))
        return False
