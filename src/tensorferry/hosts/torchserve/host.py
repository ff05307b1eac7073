"""From the fields that TorchServe hands over, to a job."""

import functools
import json
import weakref
from typing import Any

from tensorferry import __version__
from tensorferry.errors import DecodeError, InvalidInput, TooLarge, quoted
from tensorferry.hosts.attachments import Attachments
from tensorferry.hosts.torchserve.held import HeldReplies
from tensorferry.hosts.torchserve.http import Foreign
from tensorferry.hosts.torchserve.limits import Limit, ServerLimits
from tensorferry.protocol import notices, segments
from tensorferry.protocol.clocks import STAMP_FIELD
from tensorferry.protocol.deadlines import Deadlines
from tensorferry.protocol.options import CallOptions
from tensorferry.runner.request import Job
from tensorferry.wire.decoder import read_header, read_value
from tensorferry.wire.header import BARE_NAME, MAX_CACHED_BYTES, MAX_CACHED_HEADERS, Header

BINARY = "application/octet-stream"

_NOTHING = object()


class Receiver:
    def __init__(self, limits: ServerLimits, held: HeldReplies, foreign: Foreign) -> None:
        self._limits = limits
        self._held = held
        self._foreign = foreign
        self._attachments = Attachments()
        self._deadlines = Deadlines()

    def receive(self, fields: dict[str, Any], context: Any, index: int) -> Job:
        job = Job(context.get_request_id(index))
        job.limit = self._limits.whole_reply
        # gRPC calls have no headers, but each of their fields shows up here as a dict. The
        # `explain` header is no sure sign of HTTP: /invocations lacks it.
        headers = context.get_all_request_header(index)
        for name, text in headers.items():
            job.over_http |= isinstance(text, str) and not name.startswith("ts_request_sequence")
        with job.during("decode"):
            if headers.get("describe") == "True":
                job.is_question = True
                job.settle(json.dumps({"tensorferry": __version__}).encode())
            elif headers.get("explain") == "True":
                raise InvalidInput("this handler gives predictions, not explanations")
            else:
                try:
                    body = fields.get("body", fields.get("data", _NOTHING))
                    if job.over_http:
                        body = self._foreign.read_http(job, body, headers)
                    if job.pending and job.translate is None:
                        self._read(job, _payload(body, fields))
                except DecodeError as error:
                    raise InvalidInput(f"cannot read the request: {error}") from None
                if job.options.accept is not None:
                    job.deadline = self._deadlines.of(fields.get(STAMP_FIELD))
        return job

    def _read(self, job: Job, message: memoryview) -> None:
        job.request_size = len(message)
        try:
            header = read_header(message)
        except DecodeError:
            if self._foreign.read_tensor_proto(job, message):
                return
            raise
        parse = _options_cached if header.data_start <= MAX_CACHED_BYTES else _options
        options = job.options = parse(header, job.over_http)
        job.is_question = options.ask is not None or options.ticket is not None
        if options.accept is not None:
            job.limit = self._limits.large_reply
            if options.accept < job.limit.size:
                advice = f"over the client's max_reply_bytes of {options.accept:,}"
                job.limit = Limit(options.accept, advice)
        if options.reply_to and (mapping := self._attachments.get(options.reply_to)):
            job.reply_memory = segments.data_of(mapping)

        if options.ticket is not None:
            job.settle(self._held.take(options.ticket) or notices.notice(notices.NOT_HERE))
        elif options.ask == "ready":
            refused = options.reply_to and job.reply_memory is None
            why = {"no_shared_memory": self._attachments.obstacle} if refused else {}
            job.answer({"tensorferry": __version__, **why})
        elif options.request_in:
            self._read_shared(job, options.request_in, options.request_size)
        else:
            job.value = request_value(message, header)

    def _read_shared(self, job: Job, reference: segments.Reference, size: int) -> None:
        if size > self._limits.large_request.size:
            raise TooLarge(f"the request takes {size:,} bytes, {self._limits.large_request.advice}")
        mapping = self._attachments.get(reference)
        if mapping is None:
            job.settle(notices.notice(notices.UNREAD, why=self._attachments.obstacle))
            job.is_question = True
            return
        memory = segments.data_of(mapping)
        job.request_memory = weakref.ref(memory)
        message = memory.data[: max(size, 0)]
        job.request_size = len(message)
        job.value = request_value(message, read_header(message))


def _options(header: Header, over_http: bool) -> CallOptions:
    return CallOptions.parse(header.fields.get("call", {}), over_http=over_http)


_options_cached = functools.lru_cache(maxsize=MAX_CACHED_HEADERS)(_options)


def request_value(message: memoryview, header: Header) -> Any:
    # The buffer is this request's alone, so its tensors can live in it.
    value = read_value(message, header, copy=message.readonly)
    is_bare = isinstance(value, dict) and len(value) == 1 and BARE_NAME in value
    return value[BARE_NAME] if is_bare else value


def _payload(payload: object, fields: dict[str, Any]) -> memoryview:
    if payload is _NOTHING:
        came = f"the fields {quoted(', '.join(fields))}" if fields else "nothing"
        raise InvalidInput(
            f'expected a message under the gRPC input key "data" or as the HTTP body, got {came}; '
            f"over HTTP, set Content-Type: {BINARY} or application/json, "
            "as a form type loses the body"
        )
    if not isinstance(payload, bytes | bytearray):
        raise InvalidInput(
            "expected a tensorferry message, got JSON or text; "
            f"send tensorferry.encode(value) with Content-Type: {BINARY}, or JSON such as "
            '{"inputs": [{"name": "x", "shape": [2], "datatype": "FP32", "data": [0, 1]}]}'
        )
    return memoryview(payload)
