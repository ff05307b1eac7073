"""The ways in which a try can fail, and one table of what the client does about each."""

from __future__ import annotations

import collections
import enum
import math
import random
from typing import NamedTuple

from tensorferry.client.call import Call
from tensorferry.errors import (
    Error,
    ModelNotFound,
    Timeout,
    TooLarge,
    Unavailable,
    printable,
    quoted,
)
from tensorferry.protocol.failures import DeviceFailed

_FIRST_PAUSE_S = 0.2
_LONGEST_PAUSE_S = 2.0


class Retryable(Unavailable):
    """Another try may succeed. Callers get it as a plain `Unavailable`."""


class NotSent(Retryable):
    """No connection was made, so the server knows nothing of the call."""


class Silent(NotSent):
    """A connection timed out, so trying that replica again soon would hold up another call."""


class Loading(NotSent):
    """A replica has no worker ready yet. The call tries each replica until one has."""


class QueueFull(Retryable):
    """The server turned the call away, so it did not run."""

    @classmethod
    def of(cls, call: Call, server: str, why: str) -> QueueFull:
        why = printable(why[:200]) or "it has no workers, or its queue is full"
        return cls(
            f"{server} cannot take a call to model {quoted(call.model)}: {why}. "
            "Try again, add workers, or raise the setting job_queue_size"
        )


class WorkerDied(Retryable):
    """The request itself may have killed the worker."""

    @classmethod
    def during(cls, call: Call, server: str) -> WorkerDied:
        is_torchserve = server.startswith("TorchServe")
        too_large = ", or its reply was over max_response_size" if is_torchserve else ""
        return cls(
            f"the worker for model {quoted(call.model)} died during the call. The model was "
            "scaled down or removed, or else the worker crashed, was killed or ran past "
            f"responseTimeout{too_large}, and {server} will restart it. The server's log says which"
        )


class ReplyLost(Retryable):
    """The model ran, but the reply that its worker kept could not be fetched."""


class RetryNow(Exception):
    """The call did not run, and the cause is gone. `error` is raised if this keeps happening."""

    def __init__(self, error: Error) -> None:
        self.error = error


class Forget(enum.Enum):
    """What the client stops trusting, as it may have been replaced."""

    NOTHING = enum.auto()
    MODEL = enum.auto()  # what its handler can do
    SERVER = enum.auto()  # that too, and where the server listens, and which protocol it speaks


class Skip(enum.Enum):
    """Whether other calls avoid the replica."""

    NO = enum.auto()
    BRIEFLY = enum.auto()
    LONGER = enum.auto()  # and longer again each time in a row


class Rule(NamedTuple):
    moves_on: bool  # it did not run, so any other replica gets the call at once, and at no cost
    most: float  # how often one call is retried for this
    cost: int | None  # in `retries`. None needs no budget, and adds no growing pause
    pause: float  # the least, in seconds
    forget: Forget
    skip: Skip


_ANY = math.inf

# A failed device means a reload, and a broken one would fail for ever. The pause lets its worker
# exit, as TorchServe drops the batch that is being filled at that time.
# fmt: off
RULES: dict[type[Exception], Rule] = {
    #                   moves_on most  cost  pause forget          skip
    RetryNow:      Rule(False,   3,    None, 0,    Forget.MODEL,   Skip.NO),
    Loading:       Rule(True,    _ANY, None, 0.05, Forget.SERVER,  Skip.BRIEFLY),
    QueueFull:     Rule(True,    _ANY, 0,    0,    Forget.NOTHING, Skip.BRIEFLY),
    NotSent:       Rule(True,    _ANY, 1,    0,    Forget.SERVER,  Skip.BRIEFLY),
    Silent:        Rule(True,    _ANY, 1,    0,    Forget.SERVER,  Skip.LONGER),
    Retryable:     Rule(False,   _ANY, 1,    0,    Forget.MODEL,   Skip.BRIEFLY),
    ReplyLost:     Rule(False,   _ANY, 1,    0,    Forget.NOTHING, Skip.BRIEFLY),
    WorkerDied:    Rule(False,   _ANY, 2,    0,    Forget.MODEL,   Skip.BRIEFLY),
    DeviceFailed:  Rule(False,   3,    0,    2,    Forget.MODEL,   Skip.BRIEFLY),
    ModelNotFound: Rule(True,    0,    None, 0,    Forget.NOTHING, Skip.NO),
    Timeout:       Rule(False,   0,    None, 0,    Forget.NOTHING, Skip.LONGER),
}
# fmt: on


class Retries:
    """One call's budget of retries."""

    def __init__(self, call: Call, retries: int) -> None:
        self._call = call
        self._retries = retries
        self._left = retries
        self._pauses = 0
        self._failures: collections.Counter[type] = collections.Counter()
        self.passed_over: set[object] = set()  # replicas, since the last pause

    def pause_after(self, failure: Exception, *, has_others: bool = False) -> float:
        """Seconds until the next try. If there is to be none, raises what the caller gets."""
        rule = RULES[type(failure)]
        if rule.moves_on and has_others:
            return 0
        self._failures[type(failure)] += 1
        if self._failures[type(failure)] > rule.most or not self._can_afford(rule.cost):
            raise final(failure, self._pauses + 1) from None
        pause = rule.pause
        if rule.cost is not None:
            longest = min(_FIRST_PAUSE_S * 2 ** min(self._pauses, 16), _LONGEST_PAUSE_S)
            pause += random.uniform(longest / 2, longest)
            if pause >= self._call.left():
                raise final(failure, self._pauses + 1) from None
            self._left -= rule.cost
            self._pauses += 1
        elif pause >= self._call.left():
            raise self._call.timed_out() from None
        if pause:
            self.passed_over.clear()
        return pause

    def _can_afford(self, cost: int | None) -> bool:
        """A failure that costs 0 is retried even when others have used up the budget."""
        return cost is None or (self._left if cost else self._retries) > 0


def final(failure: Exception, tries: int = 1) -> Exception:
    """The failure as one of the public errors."""
    if isinstance(failure, RetryNow):
        return failure.error
    if isinstance(failure, Unavailable):
        return Unavailable(f"{failure} (tried {tries} times)" if tries > 1 else str(failure))
    return failure


def refused(error: TooLarge) -> TooLarge:
    """Mark that the request was too large, not the reply, so the model did not run."""
    vars(error)["is_refusal"] = True
    return error
