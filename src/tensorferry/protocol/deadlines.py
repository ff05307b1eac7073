"""When a caller sent its request, and its deadline, by this worker's clock.

The two clocks need not agree. Each request says when it was sent, by its caller's clock. Our time
of arrival less that one is the clocks' offset plus the delay on the way, so the smallest yet seen
bounds the offset from above. A deadline shifted by it is never earlier than the real one.
"""

from __future__ import annotations

import math
import time

from tensorferry.protocol.clocks import STAMP, THIS_HOST

_DRIFT = 1e-3  # seconds a second; NTP slews a clock by half of that at most
_MAX_CLOCKS = 4096
_LONGEST_WAIT_S = 600  # a longer one is from another host that has the same name


class Deadlines:
    def __init__(self) -> None:
        self._offsets: dict[bytes, tuple[float, float]] = {}  # and when; least recent first

    def of(self, stamp: object) -> tuple[float | None, float]:
        """Both in `time.monotonic` terms. None and infinity if the request does not tell."""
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
        # The offset hides a wait that all of a caller's requests have had. On one host it is 0.
        is_our_clock = clock.startswith(THIS_HOST) and 0 <= now - sent < _LONGEST_WAIT_S
        deadline = deadline + offset if math.isfinite(deadline) else math.inf
        return sent + (0 if is_our_clock else offset), deadline
