"""One connection of the direct protocol. It carries one call at a time.

No task or future is made for a call, as each would cost about as much as the hop to the worker.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import math
import random
import time
from typing import Any, NamedTuple

from tensorferry.engines.native.jobs import Body, Job
from tensorferry.engines.native.models import Models
from tensorferry.engines.native.reporting import reports
from tensorferry.engines.native.sessions import Visit
from tensorferry.errors import DecodeError, Error
from tensorferry.front.keys import INFERENCE, Keys
from tensorferry.front.transfers import Transfer
from tensorferry.protocol import calls, frames, ids, link
from tensorferry.protocol.calls import Failure, Response
from tensorferry.protocol.ids import Origin
from tensorferry.protocol.options import reference_in, typed

_PART_BYTES = 2**20  # of a large reply; the next is written once the caller has taken this one
_LINGER_S = 10.0  # for the caller to read that the connection ends, and to hang up
_CLOSING = frames.head(frames.CLOSING)
_SEPARATOR = frames.SEPARATOR.encode()
_KEPT = b'{"request_kept":true}'


class Target(NamedTuple):
    """What a call's frame says besides its body."""

    model: str
    version: str
    encoding: str
    if_ready: bool  # the caller has another replica to try
    reply_to: tuple[int, int, str] | None
    request_in: tuple[int, int, str] | None
    request_size: int
    session: bool  # its id, step and end come between this description and the request id


@functools.lru_cache(maxsize=1024)
def read_target(meta: bytes) -> Target:
    """Raises `Failure`."""
    try:
        fields = json.loads(meta)
        if not isinstance(fields, dict):
            raise DecodeError("expected a JSON object")
        target = Target(
            typed(fields, "model", str) or "",
            typed(fields, "version", str) or "",
            typed(fields, "encoding", str) or calls.MESSAGE,
            bool(typed(fields, "if_ready", bool)),
            _plain(reference_in(fields, "reply_to")),
            _plain(reference_in(fields, "request_in")),
            typed(fields, "request_size", int) or 0,
            bool(typed(fields, "session", bool)),
        )
        if target.encoding not in (calls.MESSAGE, calls.STREAM, calls.PROTOBUF):
            raise DecodeError("expected the encoding to be message, stream or protobuf")
        if target.request_size < 0:
            raise DecodeError("expected request_size to be 0 or more")
    except (Error, ValueError, RecursionError) as error:
        raise calls.bad_request(f"the frame's description cannot be read: {error}") from None
    if not target.model:
        raise calls.bad_request("Parameter model_name is required.")
    return target


def _read_origin(text: str) -> Origin:
    """What follows a frame's description. Raises `Failure`."""
    request_id, *trace = text.split(frames.SEPARATOR)
    try:
        request_id = ids.checked(request_id) if request_id else ids.new()
    except ValueError as error:
        raise calls.bad_request(str(error)) from None
    return Origin(request_id, ids.trace_in(dict(zip(ids.TRACE_HEADERS, trace))))


def _plain(reference: tuple[int, int, str] | None) -> tuple[int, int, str] | None:
    """`marshal` takes no named tuple."""
    return reference and (reference[0], reference[1], reference[2])


class DirectConnection(asyncio.BufferedProtocol):
    """`shares` says that the caller has shown that its memory is in reach."""

    _job: Job | None = None
    _visit: Visit | None = None  # the job's, if it is in a session
    _arriving: Body | None = None  # the body of the frame that is being read
    _upload: Transfer | None = None
    _is_paused = False
    _is_old = False  # it ends after its current call
    _is_closing = False

    def __init__(
        self,
        transport: Any,
        models: Models,
        keys: Keys,
        key: bytes,
        shares: bool,
        others: set[DirectConnection],
    ) -> None:
        self._transport = transport
        self._abort = transport.abort
        self._models = models
        self._keys = keys
        self._key = key
        self._shares = shares
        self._others = others
        self._reader = frames.FrameReader(self._allocate)
        self._unsent = memoryview(b"")
        self._trailer = b""
        self._is_answered = False
        # A call ends only once its reply is sent. TLS pauses at its limit, and TCP above it.
        transport.set_write_buffer_limits(1 if transport.get_extra_info("ssl_object") else 0, 0)
        # Not all at once, or connections that were opened together would all come back together.
        age = models.config.connection_age * random.uniform(0.9, 1)
        self._timer = asyncio.get_running_loop().call_later(age, self.retire)
        others.add(self)

    @property
    def is_busy(self) -> bool:
        return bool(self._job or self._upload or self._transport.get_write_buffer_size())

    def retire(self) -> None:
        """End the connection gently, so that its caller finds a new replica."""
        self._is_old = True
        if not self._job and not self._upload:
            self._close()

    # The event loop calls these.

    def get_buffer(self, size_hint: int) -> memoryview:
        return self._reader.space

    def buffer_updated(self, count: int) -> None:
        if self._is_closing:
            return
        try:
            if self._job:
                raise DecodeError("a second call came before the first was answered")
            if whole := self._reader.take_whole(count):
                kind, meta, body, seconds = whole
                self._check(kind, len(body), seconds)
                self._start(meta, body, len(body), seconds)
            elif frame := self._reader.advance(count):
                if self._reader.buffered:
                    raise DecodeError("a second call came with the first")
                arrived, self._arriving = self._arriving, None
                assert arrived
                self._end_upload()
                self._start(frame[0].meta, arrived, frame[0].size, frame[0].seconds)
            else:
                self._note_upload()
        except (DecodeError, Failure) as error:
            self._refuse(error if isinstance(error, Failure) else calls.bad_request(str(error)))
            self._close()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        if self._job and self._job.unread:
            self._job.unread.moved_at = time.monotonic()
        self._write()

    def connection_lost(self, error: Exception | None) -> None:
        self._is_closing = True
        self._others.discard(self)
        self._timer.cancel()
        self._drop_call()
        del self._reader  # it refers back to this, so its buffer would wait for the collector

    def _check(self, kind: int, size: int, seconds: float) -> None:
        if kind != frames.CALL or math.isnan(seconds):
            raise DecodeError("expected the frame of a call")
        if size > self._models.max_request:
            raise calls.too_large("request", self._models.max_request)

    def _allocate(self, head: frames.Head) -> memoryview | None:
        self._check(head.kind, head.size, head.seconds)
        self._arriving = body = Body(head.size)
        return body.view

    def _note_upload(self) -> None:
        if self._upload is None:
            self._upload = Transfer(self._close, is_upload=True)
            self._models.transfers.add(self._upload)
        self._upload.held = self._reader.filled
        self._upload.moved_at = time.monotonic()

    def _end_upload(self) -> None:
        if self._upload:
            self._models.transfers.discard(self._upload)
            self._upload = None

    def _start(
        self, meta: bytes, body: Body | bytes | link.Place, size: int, seconds: float
    ) -> None:
        if not self._keys.allows(INFERENCE, self._key):  # the caller will connect with its new key
            self._close()
            return
        models = self._models
        description, _, rest = meta.partition(_SEPARATOR)
        request_id = rest.decode("latin-1")
        trace = turn = None
        try:
            target = read_target(description)
            name, number, encoding, if_ready, reply_to, request_in, size_there, in_session = target
            if in_session:
                about, _, request_id = request_id.partition(frames.SEPARATOR)
                turn = models.sessions.turn_of(*about.split(" ", 2))
            if not ids.is_valid(request_id):  # the usual call has an id, and no trace
                request_id, trace = _read_origin(request_id)
            if (reply_to or request_in) and not self._shares:
                raise calls.bad_request("this connection was opened without shared memory")
            if request_in:
                size = size_there
                body = (*request_in, size)
                self._check(frames.CALL, size, seconds)
            if if_ready and models.find(name, number).is_loading:
                raise calls.still_loading(name)
            if turn is None:
                version = models.admit(name, number, size)
            elif size and turn.runs:
                self._visit = models.sessions.enter(name, number, turn, size)
                version = self._visit.version
            else:
                models.sessions.start_or_end(name, number, turn)
                named = turn.id.encode() if turn.starts else b""
                self._transport.write(frames.head(frames.REPLY, len(named)) + named)
                self._end_call()
                return
        except Failure as failure:
            self._refuse(failure, meta)
            self._end_call()
            return
        deadline = time.monotonic() + seconds
        job = Job(
            request_id,
            version.model,
            encoding,
            deadline,
            "direct",
            body,
            size,
            models.transfers,
            self._write,
            self._abort,
        )
        if trace:
            job.trace = trace
        job.reply_to = reply_to
        if encoding != calls.STREAM and not request_in:
            job.reply_at_once = self._reply_at_once
        self._job = job
        (self._visit or version).submit(job)

    def _reply_at_once(self, body: bytes, trailer: bytes) -> None:
        if not self._transport.is_closing():
            head = frames.head(frames.REPLY, len(body) + len(trailer))
            self._transport.write(head + body + trailer)
            self._is_answered = True
            self._write()

    def _write(self) -> None:
        while self._job and not self._transport.is_closing():
            if self._is_paused:
                return
            if self._unsent:
                part, self._unsent = self._unsent[:_PART_BYTES], self._unsent[_PART_BYTES:]
                self._transport.write(part)
                if not self._unsent:
                    self._unsent = memoryview(self._trailer)
                    self._trailer = b""
                elif not self._is_paused:  # a fast reader would keep the others waiting
                    asyncio.get_running_loop().call_soon(self._write)
                    return
            elif self._is_answered:
                self._end_call()
            elif (response := self._job.take()) is None:
                return
            elif isinstance(response, Failure):
                self._is_answered = True
                self._fail(response.of_call(self._job.id))
            else:
                self._begin(response, self._job.is_request_kept)

    def _begin(self, response: Response, is_request_kept: bool) -> None:
        body = response.body
        trailer = response.trailer
        self._is_answered = response.is_final
        kind = frames.REPLY if response.is_final else frames.VALUE
        meta = _KEPT if is_request_kept else b""
        if isinstance(body, int):
            kind = frames.SHARED
            meta = b'{"size":%d,"request_kept":%s}' % (body, b"true" if meta else b"false")
            body = b""
        head = frames.head(kind, len(body) + len(trailer), meta)
        if len(body) <= _PART_BYTES:  # in one write, so that the caller is woken once
            self._transport.writelines(filter(None, (head, body, trailer)))
        else:
            self._unsent = memoryview(body)
            self._trailer = trailer
            self._transport.write(head)

    def _refuse(self, failure: Failure, meta: bytes = b"") -> None:
        description, _, rest = meta.partition(_SEPARATOR)
        origin = Origin(ids.new())
        model = ""
        with contextlib.suppress(Failure):
            target = read_target(description)
            model = target.model
            if target.session:  # its id is a secret, and must stay out of the log
                rest = rest.partition(_SEPARATOR)[2]
        with contextlib.suppress(Failure):
            origin = _read_origin(rest.decode("latin-1"))
        self._fail(reports.refused(origin, "direct", failure, model))

    def _fail(self, failure: Failure) -> None:
        if self._unsent:  # the caller could not tell this from the reply that is being sent
            self._transport.abort()
            return
        fields = {"code": failure.code, "message": failure.text + failure.suffix}
        text = json.dumps({**fields, "request_id": failure.request_id}).encode()
        self._transport.write(frames.head(frames.FAILURE, len(text)) + text)

    def _end_call(self) -> None:
        self._drop_call()
        if self._is_old or self._is_paused:  # paused: it calls again without reading its errors
            self._close()

    def _drop_call(self) -> None:
        job, self._job = self._job, None
        self._is_answered = False
        if job:
            job.close()
        if self._visit:
            visit, self._visit = self._visit, None
            visit.leave()
        if self._upload or self._arriving or self._unsent:
            self._end_upload()
            self._arriving = None
            self._unsent = memoryview(b"")
            self._reader = frames.FrameReader(self._allocate)  # the old one holds the body

    def _close(self) -> None:
        """A call may be on its way. It is read and dropped, so that the caller gets this frame."""
        if self._is_closing or self._transport.is_closing():
            return
        self._is_closing = True
        self._drop_call()
        self._transport.write(_CLOSING)
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(_LINGER_S, self._transport.abort)
