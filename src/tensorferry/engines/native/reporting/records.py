"""What the log and the traces are told about a call that has ended."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorferry.errors import InferenceError, InvalidInput, Unauthorized, Unavailable
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Failure
from tensorferry.protocol.failures import code_for
from tensorferry.protocol.ids import Origin
from tensorferry.protocol.link import Steps

# The codes other than an error's class.
ANSWERED = "answered"
ABANDONED = "abandoned"


class Record(NamedTuple):
    """Times are by `time.monotonic`, and 0 for what did not happen."""

    origin: Origin
    model: str
    version: str
    protocol: str
    queued_at: float
    ended_at: float
    started_at: float = 0
    first_value_at: float = 0  # of a stream
    code: str = ANSWERED
    error: str = ""
    traceback: Sequence[str] = ()
    batch_size: int = 0
    steps: Steps = {}

    @property
    def is_failure(self) -> bool:
        """A stream's reader may leave when it has had enough."""
        return self.code != ANSWERED and not (self.code == ABANDONED and self.first_value_at)

    def failed_with(self, failure: Failure) -> Record:
        may_quote_request = failure.kind == calls.BAD_REQUEST
        return self._replace(code=code_of(failure), error="" if may_quote_request else failure.text)


def code_of(failure: Failure) -> str:
    """The class of the error that the client raises. TorchServe's HTTP status often misleads."""
    if failure.text.startswith(calls.WORKER_DIED):
        return Unavailable.__name__
    if failure.suffix:  # it is from a handler
        return (InvalidInput if failure.status == 400 else InferenceError).__name__
    if failure.code == "PERMISSION_DENIED":
        return Unauthorized.__name__
    return code_for(failure.status)
