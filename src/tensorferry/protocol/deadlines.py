"""A caller's deadline, by this worker's clock. The two clocks need not agree.

Each request says when it was sent, by its caller's clock. Our time of arrival less that one is the
clocks' offset plus the delay on the way, so the smallest yet seen bounds the offset from above.
A deadline shifted by it is never earlier than the real one.
"""

import math
import time

from tensorferry.protocol.clocks import STAMP

_DRIFT = 1e-3  # seconds a second; NTP slews a clock by half of that at most
_MAX_CLOCKS = 4096


class Deadlines:
    def __init__(self) -> None:
        self._offsets: dict[bytes, tuple[float, float]] = {}  # and when; least recent first

    def of(self, stamp: object) -> float:
        """In `time.monotonic` terms. Infinite if the request names none."""
        if not isinstance(stamp, (bytes, bytearray)) or len(stamp) != STAMP.size:
            return math.inf
        clock, sent, deadline = STAMP.unpack(stamp)
        if not math.isfinite(sent) or not math.isfinite(deadline):
            return math.inf
        now = time.monotonic()
        known, since = self._offsets.pop(clock, (math.inf, now))
        offset = min(now - sent, known + _DRIFT * (now - since))
        self._offsets[clock] = offset, now
        if len(self._offsets) > _MAX_CLOCKS:
            del self._offsets[next(iter(self._offsets))]
        return float(deadline + offset)
