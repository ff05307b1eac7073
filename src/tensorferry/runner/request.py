"""One request on its way through a runner, with its own result or its own error."""

from __future__ import annotations

import math
import sys
import time
from bdb import BdbQuit
from collections.abc import Callable, Generator, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tensorferry.errors import Error, InferenceError, InvalidInput, TooLarge
from tensorferry.protocol.clocks import STAGES
from tensorferry.protocol.failures import DeviceFailed, reported_kind
from tensorferry.protocol.link import Steps
from tensorferry.runner import causes, outputs
from tensorferry.runner.devices import SegmentFor
from tensorferry.wire.encoder import Message

if TYPE_CHECKING:
    from tensorferry.runner.sessions.session import Session

Values = Generator[Message, None, None]


class Limit(NamedTuple):
    size: int
    advice: str  # how to raise it, for the error


NO_LIMIT = Limit(sys.maxsize, "more than any buffer holds")
_NO_SECONDS = dict.fromkeys(STAGES, 0.0)


class Events(Protocol):
    """What a runner tells its host."""

    def failed(self, request: Request, cause: BaseException) -> None:
        """Called once `request.error` is set. The traceback of `cause` is not kept afterwards."""

    def warn(self, text: str) -> None: ...

    def device_failed(self) -> None:
        """The device is unusable until the process is replaced."""


class Request:
    """`with request.during(stage):` times a step, and makes any exception this request's error."""

    # The host sets these.
    index = 0  # its call's place in the batch, as ids may repeat
    for_log: tuple[str, list[str]] | None = None  # its failure's text and traceback
    value: Any = None
    form: Hashable = None  # equal for values that differ only in their arrays' contents
    outputs: list[str] | None = None  # the parts that the caller wants
    wants_stream = False
    session: Session | None = None
    alone = False  # run it by itself, as it may have caused a device fault
    max_values: int | None = None  # the most to take from a generator, if not streamed
    deadline = math.inf  # by time.monotonic
    has_left: Callable[[], bool] | None = None  # whether its caller has hung up
    segment_for: SegmentFor | None = None  # only if its reply is sent as it is

    pending = True  # it has no output or error yet
    shape_warning: str | None = None  # reported as the likely cause if the model fails
    range_warning: str | None = None  # likewise, for values outside a guessed range
    input: Any = None  # as the model takes it
    batch_size = 0
    yields = False  # `forward` gave it an iterator
    steps: Steps = {}  # only a TimingRunner notes them

    # A finished request has an output, has an error, or is abandoned.
    output: Message | Values | None = None
    error: Error | None = None
    abandoned = False

    def __init__(self, request_id: str, events: Events, limit: Limit = NO_LIMIT) -> None:
        self.id = request_id
        self._events = events
        self.limit = limit
        self.seconds = _NO_SECONDS.copy()

    def message_for(self, output: Any) -> Message:
        """Build the reply without copying its tensors. Raises `TooLarge` if it cannot be sent."""
        message = Message(outputs.sendable(output, self.outputs))
        if (size := message.size) > self.limit.size:
            self.check_size(size)
        return message

    def check_size(self, size: int) -> None:
        if size > self.limit.size:
            raise TooLarge(f"the reply takes {size:,} bytes, {self.limit.advice}")

    def settle(self, output: Message | Values | None) -> None:
        self.pending = False
        self.output = output

    def is_late(self) -> bool:
        """Whether nobody is waiting for its answer any more."""
        return time.monotonic() > self.deadline or (self.has_left is not None and self.has_left())

    def abandon(self) -> None:
        """Drop the work of a caller that has given up."""
        self.abandoned = True
        self.settle(None)

    def fail(self, cause: BaseException) -> None:
        """Keep only the error's text: its traceback would hold on to the tensors."""
        text = causes.summary(cause)
        kind = reported_kind(cause) if isinstance(cause, Error) else InferenceError
        if isinstance(cause, DeviceFailed):
            kind = DeviceFailed
        elif self.range_warning and not (
            isinstance(cause, Error) or causes.is_out_of_memory(cause)
        ):
            warnings = "\n".join(filter(None, [self.shape_warning, self.range_warning]))
            kind = InvalidInput
            text = f"{warnings}. The model said: {text}"
        elif self.shape_warning and causes.is_about_sizes(cause):
            kind = InvalidInput
            text = f"{self.shape_warning}. The model said: {text}"
        elif self.shape_warning and kind is InferenceError:
            text += f"\nThe request is unlike the examples, which may matter: {self.shape_warning}"
        self.error = kind(text)
        self.error.request_id = self.id
        self.pending = False
        self.input = None
        self.output = None
        self._events.failed(self, cause)

    def during(self, stage: str) -> Request:
        self._stage = stage
        return self

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, kind: object, cause: BaseException | None, traceback: object) -> bool:
        self.seconds[self._stage] += time.perf_counter() - self._started
        if cause is None or isinstance(cause, (KeyboardInterrupt, BdbQuit)):
            return False
        self.fail(cause)
        return True
