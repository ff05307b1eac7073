"""One call's options, deadline, cancellation and timing."""

from __future__ import annotations

import math
import secrets
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from tensorferry.client.tracing import API_MODULE, current_trace
from tensorferry.errors import Error, Timeout, Unavailable, quoted
from tensorferry.protocol import clocks, frames, ids

_TIMING_TAG = secrets.token_hex(8)
_FOR_EVER_S = 10**8  # gRPC overflows on a longer timeout, and times out at once


class Call:
    """What all tries of one call have in common.

    Whatever a caller sets for one call belongs here. Both transports send `options` to the handler.
    """

    tried_at: float | None = None  # when its latest try began, if that is not the first
    is_cancelled = False
    # A transport sets this while it waits, and then checks for a cancel that came earlier.
    on_cancel: Callable[[], object] | None = None
    was_turned_away = False  # by a kept connection; the others may have an old key too
    has_replicas = False  # another server could take it
    trace: Mapping[str, str] = {}  # the caller's current span, as headers
    replica: Any = None  # the only one that can take it, as that holds its session
    in_session = False  # its label then starts with the session's id and step
    _has_callers_id = False

    def __init__(
        self,
        model: str,
        version: str | None,
        timeout: float | None,
        timing: dict[str, Any] | None = None,
        request_id: str | None = None,
    ) -> None:
        if not isinstance(model, str):
            raise TypeError(f"expected the model's name first, got {type(model).__name__}")
        if timeout is not None and not isinstance(timeout, (int, float)):
            raise TypeError(f"expected timeout to be seconds or None, got {quoted(timeout)}")
        if timing is not None and not isinstance(timing, dict):
            raise TypeError(f"expected timing to be a dict to fill, got {quoted(timing)}")
        self.model = model
        self.version = str(version) if version else ""
        self.timeout = None if timeout is None or timeout > _FOR_EVER_S else timeout
        self.timing = timing
        if request_id is None:
            request_id = ids.new()
        else:
            request_id = ids.checked(request_id)
            self._has_callers_id = True
        self.id = self.label = request_id  # the label is its id and trace, for a direct call
        if API_MODULE in sys.modules and (trace := current_trace()):
            self.trace = trace
            self.label = frames.SEPARATOR.join([request_id, *trace.values()])
        self.options: dict[str, Any] = {}  # the call options of docs/protocol.md
        if timing is not None:
            timing.clear()
            self.options["timing_tag"] = _TIMING_TAG
        self.restart_clock()

    def cancel(self) -> None:
        """Stop waiting for the answer. Any thread may call this."""
        self.is_cancelled = True
        if on_cancel := self.on_cancel:
            on_cancel()

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise Unavailable("the call was cancelled") from None

    def restart_clock(self) -> None:
        self.started = time.monotonic()
        self.deadline = math.inf if self.timeout is None else self.started + self.timeout

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def failed(self, error: Error) -> None:
        """Call this last. Until then, an error has an id only if the handler has reported it."""
        if error.request_id and not self._has_callers_id:
            self.id = error.request_id  # TorchServe makes ids of its own, and logs those
        error.request_id = self.id
        if self.timing is not None:
            self.finish_timing()

    def timed_out(self) -> Timeout:
        within = "in time" if self.timeout is None else f"within {self.timeout:g} s"
        return Timeout(
            f"model {quoted(self.model)} gave no answer {within}; raise timeout=, "
            "or look in the server's log for a model that fails to load"
        )

    def stream_timed_out(self, which: str) -> Timeout:
        return Timeout(
            f"model {quoted(self.model)} sent no {which} value within {self.timeout:g} s; "
            "raise timeout="
        )

    def without_timing(self, reply: memoryview) -> memoryview:
        """If the worker has put its timing after the reply, move that into `timing`."""
        end = len(reply) - clocks.TIMING.size
        if self.timing is None or end < 0:
            return reply
        tag, *seconds, batch_size = clocks.TIMING.unpack(reply[end:])
        if tag != _TIMING_TAG.encode():
            return reply
        for key, spent in zip((*clocks.STAGES, "queue"), seconds):
            self.timing[key] = self.timing.get(key, 0.0) + spent
        if batch_size:
            self.timing["batch_size"] = batch_size
        return reply[:end]

    def finish_timing(self) -> None:
        assert self.timing is not None
        told = dict(self.timing)
        total = time.monotonic() - self.started
        self.timing.clear()
        self.timing.update({stage: told[stage] for stage in clocks.STAGES if stage in told})
        transit = total - sum(self.timing.values())
        self.timing.update(transit=transit, total=total)
        retries = self.tried_at - self.started if self.tried_at else 0.0
        if "queue" in told:
            self.timing["queue"] = max(0.0, min(told["queue"], transit - retries))
        self.timing["retries"] = retries
        if "batch_size" in told:
            self.timing["batch_size"] = told["batch_size"]
        self.timing.update({way: told.get(way, False) for way in ("direct", "shared_memory")})
        self.timing["request_id"] = self.id
