"""Which failures are retried, how often, and after what pause."""

from __future__ import annotations

import random

from tensorferry.client.call import Call
from tensorferry.errors import Error, ModelNotFound, TooLarge, Unavailable, printable, quoted

_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 2.0
_LOADING_PAUSE_S = 0.05
_MAX_RETRIES_NOW = 3
_MAX_LOST_DEVICES = 3  # each is a reload, and a broken GPU would fail for ever


class Retryable(Unavailable):
    """Another try may succeed. Callers get it as a plain `Unavailable`."""

    cost = 1  # in retries
    least_pause = 0.0  # in seconds


class NotSent(Retryable):
    """No connection was made, so the server knows nothing of the call."""


class QueueFull(Retryable):
    """The server turned the call away, so it did not run."""

    cost = 0

    @classmethod
    def of(cls, call: Call, server: str, why: str) -> QueueFull:
        why = printable(why[:200]) or "it has no workers, or its queue is full"
        return cls(
            f"{server} cannot take a call to model {quoted(call.model)}: {why}. "
            "Try again, add workers, or raise the setting job_queue_size"
        )


class Loading(NotSent):
    """A replica has no worker ready yet. The call tries each replica until one has."""


class Silent(NotSent):
    """A connection timed out, so trying that replica again soon would hold up another call."""


class WorkerDied(Retryable):
    """Counts as two retries, because the request itself may have killed the worker."""

    cost = 2

    @classmethod
    def during(cls, call: Call, server: str) -> WorkerDied:
        is_torchserve = server.startswith("TorchServe")
        too_large = ", or its reply was over max_response_size" if is_torchserve else ""
        return cls(
            f"the worker for model {quoted(call.model)} died during the call. The model was "
            "scaled down or removed, or else the worker crashed, was killed or ran past "
            f"responseTimeout{too_large}, and {server} will restart it. The server's log says which"
        )


class LostDevice(Retryable):
    """The worker's device failed. Retries are not batched, so only the faulty request fails."""

    cost = 0
    # Wait for the worker to exit, as TorchServe drops the batch that is being filled at that time.
    least_pause = 2.0


class ReplyLost(Retryable):
    """The model ran, but the reply that its worker kept could not be fetched."""


def refused(error: TooLarge) -> TooLarge:
    """Mark that the request was too large, not the reply, so the model did not run."""
    vars(error)["is_refusal"] = True
    return error


class RetryNow(Exception):
    """The call did not run, and the cause is gone. `error` is raised if this keeps happening."""

    def __init__(self, error: Error) -> None:
        self.error = error


class Retries:
    """One call's retries. Moving on from a replica that did not run it costs none."""

    def __init__(self, call: Call, retries: int) -> None:
        self._call = call
        self._retries = self._left = retries
        self._pauses = self._retries_now = self._lost_devices = 0
        self.passed_over: set[object] = set()  # replicas, since the last pause

    def pause_after(
        self, failure: Retryable | RetryNow | ModelNotFound, *, has_others: bool = False
    ) -> float:
        """Seconds until the next try. If there is to be none, raises what the caller gets."""
        if isinstance(failure, RetryNow):
            self._retries_now += 1
            if self._retries_now <= _MAX_RETRIES_NOW:
                return 0
        elif isinstance(failure, (NotSent, QueueFull, ModelNotFound)) and has_others:
            return 0
        elif isinstance(failure, Loading):
            if self._call.left() <= _LOADING_PAUSE_S:
                raise self._call.timed_out() from None
            self.passed_over.clear()
            return _LOADING_PAUSE_S
        elif isinstance(failure, Retryable) and self._may_retry(failure):
            longest = min(_FIRST_PAUSE_S * 2 ** min(self._pauses, 16), _LONGEST_PAUSE_S)
            pause = failure.least_pause + random.uniform(longest / 2, longest)
            if pause < self._call.left():
                self._left -= failure.cost
                self._lost_devices += isinstance(failure, LostDevice)
                self._pauses += 1
                self.passed_over.clear()
                return pause
        raise final(failure, self._pauses + 1) from None

    def _may_retry(self, failure: Retryable) -> bool:
        """A failure that costs nothing is retried even when others have used up the budget."""
        if isinstance(failure, LostDevice) and self._lost_devices >= _MAX_LOST_DEVICES:
            return False
        return self._left > 0 if failure.cost else self._retries > 0


def final(failure: Retryable | RetryNow | ModelNotFound, tries: int = 1) -> Error:
    """The failure as one of the public errors."""
    if isinstance(failure, RetryNow):
        return failure.error
    if isinstance(failure, ModelNotFound):
        return failure
    return Unavailable(f"{failure} (tried {tries} times)" if tries > 1 else str(failure))
