"""One request on its way through the handler: from TorchServe's fields to the reply's bytes."""

import json
from types import TracebackType
from typing import Any

import torch

from tensorferry import __version__
from tensorferry.errors import DecodeError, Error, InferenceError, InvalidInput, TooLarge, quoted
from tensorferry.handler import log, outputs
from tensorferry.handler.limits import NO_LIMIT, ReplyLimit
from tensorferry.wire.decoder import read_header, read_value
from tensorferry.wire.encoder import Message
from tensorferry.wire.failures import HTTP_STATUS, reported_kind, write_failure
from tensorferry.wire.header import BARE_NAME

_BINARY = "application/octet-stream"


class Job:
    """As a context manager, it turns any exception into this request's error."""

    def __init__(self, request_id: str, limit: ReplyLimit = NO_LIMIT) -> None:
        self.id = request_id
        self.value: Any = None  # as the caller sent it
        self.question: object = None  # for the handler, in place of a value
        self.doubt: str | None = None  # about its sizes: the likely cause, should it fail
        self.input: Any = None  # as the model takes it
        self.output: Message | None = None
        self.error: Error | None = None
        self.pending = True  # the model has yet to see it
        self.wanted: list[str] | None = None
        self.over_http = False
        self._describing = False
        self._limit = limit

    @classmethod
    def of_message(cls, name: str, message: bytes) -> "Job":
        job = cls(name)
        job._read(memoryview(bytearray(message)))
        return job

    @classmethod
    def received(cls, fields: dict[str, Any], context: Any, index: int, limit: ReplyLimit) -> "Job":
        job = cls(context.get_request_id(index), limit=limit)
        # gRPC calls have no headers, but each of their fields shows up here as a dict. The
        # `explain` header is no sure sign of HTTP: /invocations lacks it.
        headers = context.get_all_request_header(index)
        job.over_http = any(
            isinstance(text, str) and not name.startswith("ts_request_sequence")
            for name, text in headers.items()
        )
        with job:
            if headers.get("describe") == "True":
                job.pending, job._describing = False, True
            elif headers.get("explain") == "True":
                raise InvalidInput("this handler gives predictions, not explanations")
            else:
                job._read(_payload(fields))
        return job

    def _read(self, payload: memoryview) -> None:
        try:
            header = read_header(payload)
            # The worker made this buffer for us alone, so the tensors can live in it.
            value = read_value(payload, header, copy=payload.readonly)
        except DecodeError as error:
            raise InvalidInput(f"cannot read the request: {error}") from None
        bare = isinstance(value, dict) and len(value) == 1 and BARE_NAME in value
        self.value = value[BARE_NAME] if bare else value

        call = header.fields.get("call", {})
        if not isinstance(call, dict):
            raise InvalidInput(f"expected the call options to be an object, got {quoted(call)}")
        self.wanted = call.get("outputs")
        if self.wanted is not None and not (
            isinstance(self.wanted, list) and all(isinstance(name, str) for name in self.wanted)
        ):
            raise InvalidInput(f"expected outputs to be a list of names, got {quoted(self.wanted)}")
        self.question = call.get("ask")

    def answer(self, output: Any) -> Message:
        """Lay out the reply, and refuse it before any copy is made if it cannot be sent."""
        message = Message(outputs.sendable(output, self.wanted))
        if message.size > self._limit.size:
            raise TooLarge(f"the reply takes {message.size:,} bytes, {self._limit.advice}")
        self.pending, self.output = False, message
        return message

    def reply(self, context: Any, index: int) -> bytes:
        if self._describing:
            return json.dumps({"tensorferry": __version__}).encode()
        if self.output is not None:
            with self:
                body = self.output.to_bytes()
        if self.error is not None:
            body = write_failure(self.error, self._limit.size)

        if not self.over_http:
            # Without it, a StreamPredictions call takes the worker down. HTTP hangs on it.
            context.set_response_header(index, "ts_stream_next", "false")
        elif self.error is None:
            context.set_response_content_type(index, _BINARY)
        else:
            context.set_response_content_type(index, "application/json")
            # The phrase stays ASCII and ours: anything else hangs or restarts the worker.
            kind = reported_kind(self.error)
            context.set_response_status(HTTP_STATUS[kind], kind.__name__, index)
        return body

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


def _payload(fields: dict[str, Any]) -> memoryview:
    name = next((name for name in ("body", "data") if name in fields), None)
    if name is None:
        came = f"the fields {quoted(', '.join(fields))}" if fields else "nothing"
        raise InvalidInput(
            f'expected a message under the gRPC input key "data" or as the HTTP body, got {came}; '
            f"over HTTP, set Content-Type: {_BINARY}, as a form type loses the body"
        )
    payload = fields[name]
    if not isinstance(payload, bytes | bytearray):
        raise InvalidInput(
            "expected a tensorferry message, got JSON or text; "
            f"send tensorferry.encode(value) with Content-Type: {_BINARY}"
        )
    return memoryview(payload)
