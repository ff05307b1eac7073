"""A native worker's calls to other models, which the front queues like any others."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from typing import Any

from tensorferry.errors import Error, InferenceError, Timeout, TooLarge, Unavailable
from tensorferry.interop.replies import read_any_reply
from tensorferry.protocol import arguments, calls
from tensorferry.protocol.pool import Pool
from tensorferry.protocol.segments import SHARE_FROM_BYTES, Segment
from tensorferry.wire.encoder import Message
from tensorferry.worker.link import Link, LinkedJob

ONLY_IN_A_HOOK = "call_model works only in a hook, and not in a thread that the handler starts"

_KINDS: dict[int, type[Error]] = {413: TooLarge, 503: Unavailable, 504: Timeout, 507: TooLarge}


class Callees:
    """`limit` is for a reply, in bytes."""

    def __init__(self, front: Link, limit: int) -> None:
        self._front = front
        self._limit = limit
        self._requests = Pool()
        self._for_reply: Segment | None = None
        self._thread = threading.current_thread()  # the only one that may read from the front

    def call(
        self, job: LinkedJob | None, name: str, value: Any, outputs: Iterable[str] | None
    ) -> Any:
        """`job` is the call that is being answered."""
        if threading.current_thread() is not self._thread or (job and job.is_answered):
            raise Error(ONLY_IN_A_HOOK)
        message = Message(value, {**arguments.output_options(outputs), "accept": self._limit})
        request, reply = self._segments_for(message.size)
        if request:
            message.write_into(request.data)
        body = (*request.reference, message.size) if request else message.to_bytes()
        # After a failure, the other worker may still use the segments, so they are dropped.
        self._for_reply = None
        reply_to = reply and (*reply.reference,)
        answer, failure, is_free = self._front.ask(job and job.slot, name, body, reply_to)
        if failure:
            raise _error_for(*failure)
        self._for_reply = reply
        if request and is_free:
            self._requests.give_back(request)
        memory = reply.data[:answer] if reply and type(answer) is int else memoryview(answer)
        result = read_any_reply(memory, self._limit)
        if result.kind is not None:  # the only notice that such a call can get
            raise Timeout("the caller's deadline has passed")
        return result.value

    def _segments_for(self, size: int) -> tuple[Segment | None, Segment | None]:
        """The one for the reply takes memory only as far as it has been written."""
        if self._front.shares:
            with contextlib.suppress(OSError):
                reply = self._for_reply or Segment(self._limit, lazy=True)
                return self._requests.take(size) if size >= SHARE_FROM_BYTES else None, reply
        return None, None


def _error_for(status: int, text: str) -> Error:
    """A missing model is no `ModelNotFound`, which the caller would take to be about its own."""
    return (Unavailable if text == calls.WORKER_DIED else _KINDS.get(status, InferenceError))(text)
