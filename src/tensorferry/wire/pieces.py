"""A reply in another format, before it is copied to where the front can get it."""

from __future__ import annotations

from collections.abc import Sequence

from tensorferry.wire.memory import copy_bytes


class Pieces:
    """Large tensors are still where the model has left them."""

    def __init__(self, pieces: Sequence[bytes | memoryview]) -> None:
        self._pieces = pieces

    def __len__(self) -> int:
        return sum(map(len, self._pieces))

    def __bytes__(self) -> bytes:
        return b"".join(self._pieces)

    def write_into(self, target: memoryview) -> None:
        for piece in self._pieces:
            copy_bytes(target[: len(piece)], memoryview(piece))
            target = target[len(piece) :]
