"""When a failed try gets another."""

import random

from tensorferry.client.link import Call, StartOver
from tensorferry.client.statuses import NotSent, Passing
from tensorferry.errors import Error, Unavailable

_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 2.0
_MAX_FRESH_STARTS = 3


class Retries:
    """For one call. A replica that could not be reached costs no retry while others are left."""

    def __init__(self, call: Call, retries: int) -> None:
        self._call = call
        self._retries = retries
        self._used = self._failovers = self._fresh_starts = 0

    def pause_after(self, failure: Passing | StartOver, replicas: int) -> float:
        """Seconds until the next try. If there is to be none, raises what the caller gets."""
        if isinstance(failure, StartOver):
            self._fresh_starts += 1
            if self._fresh_starts <= _MAX_FRESH_STARTS:
                return 0
        elif isinstance(failure, NotSent) and self._failovers < replicas - 1:
            self._failovers += 1
            return 0
        elif self._used < self._retries:
            longest = min(_FIRST_PAUSE_S * 2 ** min(self._used, 16), _LONGEST_PAUSE_S)
            pause = random.uniform(longest / 2, longest)
            if pause < self._call.left():
                self._used, self._failovers = self._used + 1, 0
                return pause
        raise self.final(failure) from None

    def final(self, failure: Passing | StartOver) -> Error:
        if isinstance(failure, StartOver):
            error: Error = failure.args[0]
            return error
        return Unavailable(
            f"{failure} (tried {self._used + 1} times)" if self._used else str(failure)
        )
