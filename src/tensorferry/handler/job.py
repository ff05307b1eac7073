"""One request on its way through the handler, with its own result or its own error."""

from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch

from tensorferry.errors import Error, InferenceError, InvalidInput, TooLarge
from tensorferry.handler import log, outputs
from tensorferry.handler.limits import NO_LIMIT, Limit
from tensorferry.handler.options import CallOptions
from tensorferry.wire.encoder import Message
from tensorferry.wire.failures import reported_kind
from tensorferry.wire.memory import Octets

_NO_OPTIONS = CallOptions()


class Job:
    """As a context manager, it turns any exception into this request's error."""

    def __init__(self, request_id: str, value: Any = None) -> None:
        self.id = request_id
        self.value = value  # as the caller sent it
        self.options = _NO_OPTIONS
        self.limit: Limit = NO_LIMIT
        self.over_http = False
        self.request_memory: Callable[[], object] | None = None  # a weak reference, if it is shared
        self.reply_memory: Octets | None = None

        self.pending = True  # the model has yet to see it
        self.doubt: str | None = None  # about its sizes: the likely cause, should it fail
        self.input: Any = None  # as the model takes it
        self.output: Message | bytes | None = None  # bytes go out as they are
        self.error: Error | None = None

    def answer(self, output: Any) -> Message:
        """Lay out the reply, and refuse it before any copy is made if it cannot be sent."""
        message = Message(outputs.sendable(output, self.options.outputs))
        if message.size > self.limit.size:
            raise TooLarge(f"the reply takes {message.size:,} bytes, {self.limit.advice}")
        self.settle(message)
        return message

    def settle(self, output: Message | bytes) -> None:
        self.pending, self.output = False, output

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

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, cause: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if cause is None or isinstance(cause, KeyboardInterrupt):
            return False
        self.fail(cause)
        return True
