"""Converts a request's send time and deadline from its caller's clock to this worker's.

The two clocks need not agree. A request's arrival time minus its send time is the offset between
the clocks plus the transit time. So the smallest difference seen is an upper bound on the offset,
and a deadline shifted by that bound is never earlier than the real one.
"""

from __future__ import annotations

import math
import time

from tensorferry.protocol.clocks import STAMP, THIS_HOST

_DRIFT = 1e-3  # seconds per second; NTP slews a clock by half of that at most
_MAX_CLOCKS = 4096
_LONGEST_WAIT_S = 600  # a longer apparent wait means another host with the same name


class Deadlines:
    def __init__(self) -> None:
        self._offsets: dict[bytes, tuple[float, float]] = {}  # (offset, when), oldest first

    def of(self, stamp: object) -> tuple[float | None, float]:
        """The send time and deadline by `time.monotonic`. None and infinity without a stamp."""
        if not isinstance(stamp, (bytes, bytearray)) or len(stamp) != STAMP.size:
            return None, math.inf
        clock, sent, deadline = STAMP.unpack(stamp)
        if not math.isfinite(sent):
            return None, math.inf
        now = time.monotonic()
        known, since = self._offsets.pop(clock, (math.inf, now))
        offset = min(now - sent, known + _DRIFT * (now - since))
        self._offsets[clock] = offset, now
        if len(self._offsets) > _MAX_CLOCKS:
            del self._offsets[next(iter(self._offsets))]
        # On the same host the true offset is 0. The estimate would hide a constant queueing delay.
        is_our_clock = clock.startswith(THIS_HOST) and 0 <= now - sent < _LONGEST_WAIT_S
        deadline = deadline + offset if math.isfinite(deadline) else math.inf
        return sent + (0 if is_our_clock else offset), deadline
