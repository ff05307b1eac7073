"""The host in a TorchServe worker: its frontend's limits, large replies and metrics."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from typing import Any

import torch
from ts.service import Service

from tensorferry import cgroups
from tensorferry.errors import Unavailable
from tensorferry.files.mar import batch_delay
from tensorferry.protocol import notices
from tensorferry.protocol.attachments import Attachments, why_switched_off
from tensorferry.wire.encoder import Message
from tensorferry.wire.memory import keep_freed_memory
from tensorferry.worker import arrival, log, ts_internals
from tensorferry.worker.batches import BatchHost
from tensorferry.worker.bodies.translation import FrontendExchange
from tensorferry.worker.context import batch_size_of, version_of
from tensorferry.worker.exchange import ENTRY_POINTS
from tensorferry.worker.torchserve import frontend, streams
from tensorferry.worker.torchserve.held import HeldReplies
from tensorferry.worker.torchserve.limits import server_limits
from tensorferry.worker.torchserve.metrics import Metrics

_HELD_REPLIES = 4  # how many replies of the largest size may be held at once


class TorchServeHost(BatchHost):
    def __init__(self, context: Any) -> None:
        self._version = version_of(context)
        # Read before the model loads, as the file may be edited meanwhile.
        limits = server_limits()
        delay = batch_delay(context.model_yaml_config or {}, batch_size_of(context))
        super().__init__(context, limits, delay)
        self._streams = streams.Sender(limits.whole_reply.size, limits.large_reply)
        if ts_internals.is_torchserves_worker():
            keep_freed_memory()
            _share_cores()

    def start(self) -> None:
        self._open_readers(Attachments(why_switched_off()))
        self._held = HeldReplies(self.runner.folder, _HELD_REPLIES * self.reply_limit.size)
        self._metrics = Metrics(self._context, self._version)
        if ts_internals.is_torchserves_worker():
            ts_internals.once_loaded(self.adopt)
        self._log_ready()

    def adopt(self, service: Service) -> None:
        super().adopt(service)
        if not self.runner.own_hooks.isdisjoint(ENTRY_POINTS):  # these may raise
            arrival.keep_probes_apart(service, is_ours=lambda: True)

    def reply(self, exchanges: Sequence[FrontendExchange], context: Any) -> list[bytes]:
        bodies = super().reply(exchanges, context)
        self._metrics.count(exchanges, self.last_ended)
        return bodies

    def device_failed(self) -> None:
        """Let the worker send this batch's replies, then exit as if the frontend had hung up."""
        log.write("the device has failed; this worker ends after its replies, to be restarted")
        if connection := getattr(self._context, "cl_socket", None):
            connection.shutdown(socket.SHUT_RD)

    def _send_values(self, exchange: FrontendExchange, context: Any, index: int) -> None:
        self._streams.send_values(exchange, context, index)

    def _held_reply(self, ticket: str) -> Message | None:
        return self._held.take(ticket)

    def _body(self, exchange: FrontendExchange, reply: Message, context: Any, index: int) -> bytes:
        """Send the reply whole or in chunks, or hold it until the caller fetches it by a stream."""
        options = exchange.options
        largest = min(self._limits.whole_reply.size, notices.LARGE_REPLY_BYTES)
        if options.accept is None or reply.size <= largest:
            return reply.to_bytes()
        if options.stream:
            return self._streams.send_chunks(reply, context, index)
        if ticket := self._held.hold(reply, exchange.request.deadline - time.monotonic()):
            return notices.notice(
                notices.HELD, size=reply.size, ticket=ticket, version=self._version
            )
        # A caller whose request is in shared memory would conclude from a whole reply that this
        # handler is not a TensorHandler.
        if reply.size > self._limits.whole_reply.size or options.request_in:
            raise Unavailable(
                f"the worker has no room to keep a reply of {reply.size:,} bytes until it is "
                "fetched; try again, or free some space in the server's temporary folder"
            )
        return reply.to_bytes()


def _share_cores() -> None:
    """By default TorchServe starts a worker for each core, and torch a thread for each in each."""
    cores = cgroups.usable_cores()
    is_chosen = "OMP_NUM_THREADS" in os.environ or torch.get_num_threads() < cores
    if not is_chosen:
        threads = max(1, cores // frontend.worker_count())
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for other libraries, and child processes
