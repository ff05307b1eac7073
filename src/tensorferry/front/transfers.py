"""Bounds the memory that callers hold by sending their requests or reading their replies slowly."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from tensorferry.protocol import calls

PAUSE_S = 2.0  # a caller that moves nothing for this long has paused

_LEAST_CAPACITY_BYTES = 2**30
_LARGEST_AT_ONCE = 4
_LONGEST_PAUSE_S = 600.0
_LARGE_UPLOAD_BYTES = 2**20
_CHECK_S = 0.1


class Transfer:
    """A request that is arriving, or replies that are unread. `drop` ends it and frees them."""

    may_idle = False  # it awaits the next request of a stream, and there need not be one

    def __init__(self, drop: Callable[[], object], *, is_upload: bool) -> None:
        self.drop = drop
        self.is_upload = is_upload
        self.held = 0  # bytes
        self.moved_at = time.monotonic()

    @property
    def awaits_caller(self) -> bool:
        """A stream with nothing unread is waiting for its model, and not for its caller."""
        if self.may_idle:
            return self.held >= _LARGE_UPLOAD_BYTES
        return bool(self.held) or self.is_upload


class Transfers:
    """`largest` is the size of the largest request or reply that the server allows."""

    def __init__(self, largest: int) -> None:
        self._capacity = max(_LEAST_CAPACITY_BYTES, _LARGEST_AT_ONCE * largest)
        self._open: set[Transfer] = set()
        self._is_checking = False

    def add(self, transfer: Transfer) -> None:
        self._open.add(transfer)
        if not self._is_checking:
            self._check_later()

    def discard(self, transfer: Transfer) -> None:
        self._open.discard(transfer)

    @contextlib.contextmanager
    def upload(self, model: str) -> Iterator[Transfer]:
        """For a task that reads a request. Raises `Failure` if the upload is dropped."""
        task = asyncio.current_task()
        assert task
        self.add(transfer := Transfer(task.cancel, is_upload=True))
        try:
            yield transfer
        except asyncio.CancelledError:
            if transfer in self._open:
                raise
            raise calls.no_room(model) from None
        finally:
            self.discard(transfer)

    def _check_later(self) -> None:
        self._is_checking = bool(self._open)
        if self._is_checking:
            asyncio.get_running_loop().call_later(_CHECK_S, self._check)

    def _check(self) -> None:
        """Drop those that have paused longest, and then large uploads, whose calls have not run."""
        self._check_later()
        now = time.monotonic()
        excess = sum(each.held for each in self._open) - self._capacity
        holding = [each for each in self._open if each.awaits_caller]
        for transfer in sorted(holding, key=lambda each: each.moved_at):
            pause = now - transfer.moved_at
            is_large_upload = transfer.is_upload and transfer.held >= _LARGE_UPLOAD_BYTES
            if pause > _LONGEST_PAUSE_S or (excess > 0 and (pause > PAUSE_S or is_large_upload)):
                excess -= transfer.held
                self._open.discard(transfer)
                transfer.drop()
