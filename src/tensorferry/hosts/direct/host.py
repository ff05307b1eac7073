"""Grants leases, and runs direct calls while the worker has no batch from TorchServe's frontend.

All of it happens on the worker's main thread, inside its wait for the frontend. A hand-over between
threads would cost as much as a small call.
"""

from __future__ import annotations

import itertools
import math
import os
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from tensorferry.errors import InvalidInput
from tensorferry.hosts.direct.connection import Connection
from tensorferry.hosts.direct.listener import Listener, ListenerSettings
from tensorferry.hosts.direct.registry import Registry
from tensorferry.hosts.exchange import Exchange, Reader
from tensorferry.protocol import frames, leases
from tensorferry.protocol.failures import write_failure
from tensorferry.runner.core import Runner
from tensorferry.runner.request import Limit, Request

# For a model slower than this, the frontend's overhead does not matter, and its queue is better,
# because the frontend knows which worker is free.
SLOW_S = 0.5

_TICK_S = 0.1
_TRANSFER_WAIT_S = 0.002
_MAX_BATCH_WAIT_S = 0.005
_MIN_WAIT_S = 0.0003  # poll would round a shorter wait up to a millisecond


class Batching(NamedTuple):
    size: int
    delay: float | None  # in seconds, if the user has set one


class ParentHost(Protocol):
    """The host that owns this worker, and shares its runner with the direct path."""

    runner: Runner
    reader: Reader
    reply_limit: Limit
    last_ended: float  # when the worker finished its latest batch, from any path

    def describe(self, ids: Sequence[str]) -> None:
        """Put these request ids into the handler's context, before its hooks run."""

    def count(self, exchanges: Sequence[Exchange]) -> None: ...


class DirectHost:
    def __init__(
        self, parent: ParentHost, registry: Registry, settings: ListenerSettings, batching: Batching
    ) -> None:
        self._parent, self._runner, self._registry = parent, parent.runner, registry
        self._settings, self._batching = settings, batching
        self._issuer = leases.Issuer(registry.secret())
        self._listener = Listener(settings, self._issuer, self._count_abandoned)
        self.worker = self._listener.worker
        self._membership = registry.join(self.worker)
        self._ids = map(f"direct-{self.worker.name[:8]}-{{}}".format, itertools.count(1))
        self._watched: socket.socket | None = None
        self._tick_at = 0.0
        self._is_draining = False
        self._last_callers: Sequence[Connection] = ()
        self._last_ended = self._last_direct_ended = self._last_seconds = 0.0
        os.register_at_fork(after_in_child=self._close_in_child)

    def offer(self) -> leases.Offer:
        now = time.monotonic()
        try:
            if self._registry.is_draining():
                return leases.NoLease("the model is being stopped", for_now=True)
            free = [worker for worker, since in self._registry.members() if now - since < SLOW_S]
        except OSError as error:
            return leases.NoLease(
                f"the worker cannot list the model's other workers: {error.strerror}", for_now=True
            )
        if not free or max(self._last_seconds, self._batching.delay or 0) > SLOW_S:
            return leases.NoLease("the model is too slow to gain from direct calls", for_now=True)
        has_tls, token = self._settings.tls is not None, self._issuer.new_token(now)
        return leases.Lease(token, leases.SECONDS, tuple(free), has_tls, self._settings.max_request)

    def note_batch(self, seconds: float) -> None:
        """Record how long the model took for a batch from the frontend."""
        self._last_ended, self._last_seconds = time.monotonic(), seconds

    def decline_for_stream(self) -> None:
        """Send direct callers to other workers, as a stream is about to occupy this one."""
        self._membership.set_busy_since(-math.inf)
        self._listener.finish_replies()
        self._listener.decline_all()

    @torch.inference_mode()
    def serve_until_readable(self, frontend: socket.socket) -> None:
        """Run direct calls until the frontend sends a batch.

        That batch has priority, because its `responseTimeout` is already running.
        """
        listener = self._listener
        if self._watched is not frontend:
            listener.watch(frontend)
            self._watched = frontend
        self._membership.set_busy_since(math.inf)
        wait = 0.0
        while True:
            has_input = listener.poll(wait)
            now = time.monotonic()
            if now >= self._tick_at:
                self._tick(now)
            if listener.is_transferring and now < self._last_ended + self._last_seconds:
                # Delay the next batch, or a large tensor would move only a little between batches.
                wait = _TRANSFER_WAIT_S
            elif has_input:
                listener.detach_replies()
                self._membership.set_busy_since(now)
                return
            elif not listener.waiting:
                wait = _TICK_S
            elif not (wait := self._seconds_until_due(now)):
                self._run_batch(now)
                wait = 0 if listener.waiting else _TICK_S

    def _seconds_until_due(self, now: float) -> float:
        waiting, (size, delay) = self._listener.waiting, self._batching
        if len(waiting) >= size or self._is_draining:
            return 0
        if delay is not None:
            wait = waiting[0].active_at + delay - now
        elif all(caller in waiting for caller in self._last_callers):
            return 0
        else:  # callers that have just had their answers are likely to call again at once
            wait = self._last_ended + min(self._last_seconds, _MAX_BATCH_WAIT_S) - now
        return min(wait, _TICK_S) if wait > _MIN_WAIT_S else 0

    def _run_batch(self, now: float) -> None:
        listener, size = self._listener, self._batching.size
        # Unread replies have used up the buffer allowance.
        if listener.is_sending and not listener.has_room(0):
            listener.decline_waiting()
            return
        listener.detach_replies()
        self._membership.set_busy_since(now)
        callers = self._last_callers = listener.waiting[:size]
        del listener.waiting[:size]
        exchanges = [self._receive(caller, now) for caller in callers]
        requests = [exchange.request for exchange in exchanges]
        self._parent.describe([request.id for request in requests])
        self._runner.admit(requests)
        self._runner.run(requests)
        self._last_ended = self._last_direct_ended = time.monotonic()
        self._last_seconds = self._last_ended - now
        for caller, exchange in zip(callers, exchanges):
            self._reply(caller, exchange)
        self._parent.count(exchanges)
        self._membership.set_busy_since(math.inf)

    def _receive(self, caller: Connection, now: float) -> Exchange:
        exchange, message = self._new_exchange(caller, now), caller.message
        assert message is not None
        exchange.request.deadline = caller.deadline
        with exchange.request.during("decode"):
            self._parent.reader.read(exchange, message)
            if exchange.options.stream or exchange.options.ticket is not None:
                raise InvalidInput(
                    "streams and tickets belong on TorchServe's RPCs, not the direct path"
                )
        return exchange

    def _reply(self, caller: Connection, exchange: Exchange) -> None:
        request, limit = exchange.request, self._parent.reply_limit.size
        with request.during("encode"):
            reply = exchange.reply(limit)
            pieces = [memoryview(reply)] if isinstance(reply, bytes) else reply.pieces()
        if request.error is not None:  # encoding may have failed
            reply = write_failure(request.error, limit)
            pieces = [memoryview(reply)]
        if timing := exchange.timing():
            pieces.append(memoryview(timing))
        self._listener.send(caller, frames.frame(frames.REPLY, pieces), reply)

    def _new_exchange(self, caller: Connection, now: float) -> Exchange:
        request_id = next(self._ids)
        exchange = Exchange(Request(request_id, self._runner.events, self._parent.reply_limit))
        # A call that was sent during a batch has waited in its socket, before we read it.
        since = caller.sent_at if caller.sent_at < self._parent.last_ended else caller.active_at
        exchange.taken_at, exchange.queue_seconds = now, max(now - since, 0)
        return exchange

    def _count_abandoned(self, caller: Connection) -> None:
        exchange = self._new_exchange(caller, time.monotonic())
        exchange.request.abandon()
        self._parent.count([exchange])

    def _tick(self, now: float) -> None:
        self._tick_at = now + _TICK_S
        listener = self._listener
        listener.close_overdue(now)
        was_draining, self._is_draining = self._is_draining, self._registry.is_draining(os.getpid())
        if self._is_draining:
            listener.stop_listening()
            listener.decline_all(but_waiting=True)
            if not listener.waiting and not listener.is_sending:
                self._membership.leave()
        elif was_draining:  # the command that asked for the drain was interrupted
            listener.listen()
            self._membership.leave()
            self.worker, self._membership = listener.worker, self._registry.join(listener.worker)
        elif listener.waiting:
            # If the model is slow or the frontend keeps the worker busy, the waiting calls are
            # served sooner through the frontend's queue.
            waited = now - max(self._last_direct_ended, listener.waiting[0].active_at)
            if max(self._last_seconds, waited - (self._batching.delay or 0)) > SLOW_S:
                listener.decline_waiting()

    def _close_in_child(self) -> None:
        self._listener.close_in_child()
        self._membership.leave()
