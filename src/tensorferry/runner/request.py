"""One request on its way through the handler, with its own result or its own error."""

import math
import time
from collections.abc import Callable, Generator
from types import TracebackType
from typing import Any, Self

import torch

from tensorferry.errors import Error, InferenceError, InvalidInput, TooLarge
from tensorferry.hosts.torchserve.limits import NO_LIMIT, Limit
from tensorferry.protocol import notices
from tensorferry.protocol.clocks import STAGES
from tensorferry.protocol.failures import reported_kind
from tensorferry.protocol.options import CallOptions
from tensorferry.runner import log, outputs
from tensorferry.wire.encoder import Message
from tensorferry.wire.memory import Octets

Values = Generator[Message, None, None]

_NO_OPTIONS = CallOptions()


class Job:
    """`with job.during(stage):` times a step, and makes any exception this request's error."""

    def __init__(
        self, request_id: str, value: Any = None, options: CallOptions = _NO_OPTIONS
    ) -> None:
        self.id = request_id
        self.value = value  # as the caller sent it
        self.options = options
        self.limit: Limit = NO_LIMIT
        self.over_http = False
        self.request_memory: Callable[[], object] | None = None  # a weak reference, if it is shared
        self.reply_memory: Octets | None = None
        # For a caller that speaks another format: gives the output's body, and its HTTP headers.
        self.translate: Callable[[Any], tuple[bytes, dict[str, str]]] | None = None
        self.headers: dict[str, str] = {}
        self.deadline = math.inf  # by time.monotonic

        self.pending = True  # the model has yet to see it
        self.doubt: str | None = None  # about its sizes: the likely cause, should it fail
        self.input: Any = None  # as the model takes it
        self.output: Message | Values | bytes | None = None  # bytes go out as they are
        self.error: Error | None = None

        self.is_question = False  # about the handler, or for a held reply: no work for the model
        self.abandoned = False
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.request_size = self.reply_size = self.batch_size = 0

    def answer(self, output: Any) -> Message:
        message = self.message_for(output)
        self.settle(message)
        return message

    def message_for(self, output: Any) -> Message:
        """Lay out a reply, and refuse it before any copy is made if it cannot be sent."""
        message = Message(outputs.sendable(output, self.options.outputs))
        self.check_size(message.size)
        return message

    def check_size(self, size: int) -> None:
        if size > self.limit.size:
            raise TooLarge(f"the reply takes {size:,} bytes, {self.limit.advice}")
        self.reply_size = size

    def settle(self, output: Message | Values | bytes) -> None:
        self.pending, self.output = False, output

    def is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def abandon(self) -> None:
        """Drop the work of a caller that has given up."""
        self.abandoned = True
        self.settle(notices.notice(notices.LATE))

    def fail(self, cause: BaseException) -> None:
        """Keep only the error's text: its traceback would hold on to the tensors."""
        text = log.summary(cause)
        if isinstance(cause, torch.OutOfMemoryError | MemoryError):
            text = f"out of memory; send less in one request. {text}"
        kind = reported_kind(cause) if isinstance(cause, Error) else InferenceError
        if self.doubt and kind is InferenceError:
            kind, text = InvalidInput, f"{self.doubt}. The model said: {text}"
        self.error = kind(text)
        self.error.request_id = self.id
        self.pending, self.input, self.output = False, None, None
        log.write(f"request {self.id} failed: {text}", cause if kind is InferenceError else None)

    def during(self, stage: str) -> Self:
        self._stage = stage
        return self

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(
        self, kind: object, cause: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self.seconds[self._stage] += time.perf_counter() - self._started
        if cause is None or isinstance(cause, KeyboardInterrupt):
            return False
        self.fail(cause)
        return True
