"""When a failed try gets another."""

import random

from tensorferry.client.grpc.statuses import NotSent, Passing, QueueFull, WorkerDied
from tensorferry.client.grpc.transport import Call, StartOver
from tensorferry.errors import Error, ModelNotFound, Unavailable

Failure = Passing | StartOver | ModelNotFound

_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 2.0
_MAX_FRESH_STARTS = 3
_COSTS: dict[type, int] = {QueueFull: 0, WorkerDied: 2}  # in retries


class Retries:
    """For one call. A full queue costs no retry, nor does a replica while others are left."""

    def __init__(self, call: Call, retries: int) -> None:
        self._call = call
        self._left = retries
        self._pauses = self._failovers = self._fresh_starts = 0

    def pause_after(self, failure: Failure, replicas: int) -> float:
        """Seconds until the next try. If there is to be none, raises what the caller gets."""
        if isinstance(failure, StartOver):
            self._fresh_starts += 1
            if self._fresh_starts <= _MAX_FRESH_STARTS:
                return 0
        elif isinstance(failure, NotSent | ModelNotFound) and self._failovers < replicas - 1:
            self._failovers += 1
            return 0
        elif isinstance(failure, Passing) and self._left > 0:
            longest = min(_FIRST_PAUSE_S * 2 ** min(self._pauses, 16), _LONGEST_PAUSE_S)
            pause = random.uniform(longest / 2, longest)
            if pause < self._call.left():
                self._left -= _COSTS.get(type(failure), 1)
                self._pauses, self._failovers = self._pauses + 1, 0
                return pause
        raise self.final(failure) from None

    def final(self, failure: Failure) -> Error:
        if isinstance(failure, StartOver):
            error: Error = failure.args[0]
            return error
        if isinstance(failure, ModelNotFound):
            return failure
        tried = f" (tried {self._pauses + 1} times)" if self._pauses else ""
        return Unavailable(f"{failure}{tried}")
