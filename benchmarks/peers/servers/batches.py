"""Runs the requests that a peer has collected through a TorchScript model, as one batch or few."""

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_MOST_PADDING = 16  # tokens, which is tensorferry's own limit on a CPU

warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class Model:
    """BENCH_MODEL is its file. BENCH_JOIN is `stack` for images, and `pad` or `group` for texts."""

    def __init__(self) -> None:
        self._network = torch.jit.load(os.environ["BENCH_MODEL"])  # type: ignore[no-untyped-call]
        self._join = os.environ["BENCH_JOIN"]

    def on_bytes(self, bodies: Sequence[bytes]) -> list[bytes]:
        if self._join == "stack":
            rows = [np.frombuffer(body, np.float32).reshape(3, 224, 224) for body in bodies]
            return [answer.tobytes() for answer in self.on_rows(rows)]
        texts = [np.frombuffer(body, np.int64) for body in bodies]
        return [answer.tobytes() for answer in self.on_rows(texts)]

    @torch.inference_mode()
    def on_rows(self, rows: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        answers: dict[int, NDArray[Any]] = {}
        for group in self._groups(rows):
            tensors = [torch.from_numpy(rows[index]) for index in group]
            batch = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
            answers.update(zip(group, self._network(batch).numpy(), strict=True))
        return [answers[index] for index in range(len(rows))]

    def _groups(self, rows: Sequence[NDArray[Any]]) -> Iterator[list[int]]:
        group: list[int] = []
        for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
            padding = len(rows[group[0]]) - len(rows[index]) if group else 0
            if self._join == "group" and padding > _MOST_PADDING:
                yield group
                group = []
            group.append(index)
        yield group
