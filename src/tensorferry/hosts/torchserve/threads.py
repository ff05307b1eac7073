"""A worker's share of the cores, which changes when `serve` gains or loses workers."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import torch

from tensorferry.hosts.torchserve.reports import THREADS_VARIABLE

_REFRESH_EVERY_S = 1.0


class ThreadShare:
    def __init__(self) -> None:
        self._path = os.environ.get(THREADS_VARIABLE)
        self._applied = torch.get_num_threads()
        self._refresh_at = 0.0
        self.refresh(0.0)

    def refresh(self, now: float) -> None:
        if now < self._refresh_at or not self._path:
            return
        self._refresh_at = now + _REFRESH_EVERY_S
        if torch.get_num_threads() != self._applied:  # the handler has chosen for itself
            return
        with contextlib.suppress(OSError, ValueError):
            if (share := int(Path(self._path).read_bytes())) != self._applied:
                torch.set_num_threads(share)
                self._applied = share
