"""A call whose reply may have to be translated into the caller's own format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Union

from tensorferry.errors import TooLarge
from tensorferry.interop.fields import BINARY, JSON
from tensorferry.protocol.calls import AS_EVENT, EVENTS
from tensorferry.protocol.failures import HTTP_STATUS, reported_kind
from tensorferry.protocol.segments import SHARE_FROM_BYTES
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Limit, Request
from tensorferry.wire.decoder import decode, read_parts
from tensorferry.wire.encoder import Message
from tensorferry.wire.pieces import Pieces
from tensorferry.worker.exchange import Exchange

JSON_HEADERS = {"content-type": JSON}
# The last of these keeps nginx from holding events back.
_EVENT_HEADERS = {AS_EVENT: "", "content-type": EVENTS, "x-accel-buffering": "no"}

# A body in the caller's format, and its HTTP headers.
Translation = tuple[Union[bytes, Pieces], dict[str, str]]


class FrontendExchange(Exchange):
    """A call that came through the frontend, so perhaps over HTTP or in another format."""

    translate: Callable[[Any], Translation] | None = None
    takes_messages = False  # whether `translate` opens the reply itself
    size_advice = ""  # added to the error if the translated reply is too large

    def __init__(self, request: Request, headers: Mapping[str, Any]) -> None:
        super().__init__(request)
        # gRPC calls have no headers, but each of their fields shows up here as a dict. The
        # `explain` header is no sure sign of HTTP: /invocations lacks it.
        self.over_http = any(
            isinstance(text, str) and not name.startswith("ts_request_sequence")
            for name, text in headers.items()
        )

    def split_into_instances(self, values: Sequence[Any], runner: Runner) -> None:
        """Run each instance as a request. `translate` then gets the list of their outputs."""
        limit = self.request.limit
        count = len(values)
        if count > 1:  # share the limit, or the outputs together could exceed it
            limit = Limit(limit.size // count, f"so {count:,} of them would be {limit.advice}")
        self.instances = [Request(self.request.id, runner.events, limit) for _ in values]
        for instance, value in zip(self.instances, values):
            instance.value = value
            instance.index = self.request.index
        self.request.settle(None)

    def send_as_events(self) -> None:
        """Stream each value as JSON, which the front makes into server-sent events."""
        from tensorferry.interop.plain.replies import write_json

        advice = "take this stream with tensorferry's client"
        self.options = self.options._replace(values=True)
        self.request.wants_stream = True
        self.reply_headers = _EVENT_HEADERS
        self.translate = lambda value: (write_json(value, advice), _EVENT_HEADERS)
        self.takes_messages = False
        self.size_advice = ""

    def reply(self, limit: int) -> Message | bytes:
        request = self.request
        outputs = []
        for index, instance in enumerate(self.instances):
            request.batch_size = max(request.batch_size, instance.batch_size)
            for stage, seconds in instance.seconds.items():
                request.seconds[stage] += seconds
            if isinstance(instance.output, Message):
                outputs.append(instance.output)
            elif request.error is None and instance.error is not None:
                request.error = type(instance.error)(f"instance {index}: {instance.error}")
                request.error.request_id = request.id
        if outputs and request.error is None:
            return bytes(self.translated([value_in(output) for output in outputs]))
        return super().reply(limit)

    def streamed(self, value: Message) -> Message | Pieces | bytes:
        return self.translated(value) if self.translate else super().streamed(value)

    def translated(self, output: Any) -> Pieces | bytes:
        """`output` is a value, or the `Message` that holds it."""
        assert self.translate
        if isinstance(output, Message) and not self.takes_messages:
            output = value_in(output)
        body, self.reply_headers = self.translate(output)
        size = len(body)
        try:
            self.request.check_size(size)
        except TooLarge as error:
            raise TooLarge(f"{error}{self.size_advice}") from None
        self.reply_size = size + (self.reply_size if self.options.values else 0)
        return body

    def set_http_headers(self, context: Any, index: int) -> None:
        if self.request.error is None:
            for name, text in {"content-type": BINARY, **self.reply_headers}.items():
                context.set_response_header(index, name, text)
        else:
            context.set_response_content_type(index, JSON)
            # The reason phrase must be fixed ASCII: other text can hang or restart the worker.
            kind = reported_kind(self.request.error)
            context.set_response_status(HTTP_STATUS[kind], kind.__name__, index)


def value_in(reply: Message) -> Any:
    """Its tensors may share the model's memory, so they are valid as long as the reply is."""
    if reply.data_size < SHARE_FROM_BYTES:
        return decode(reply.to_bytes(), copy=False)
    return read_parts(*reply.parts())
