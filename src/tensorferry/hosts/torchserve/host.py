"""The host in a TorchServe worker: its frontend's limits, its metrics and the direct path."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from ts.protocol import otf_message_handler

from tensorferry.errors import ModelNotFound, Unavailable
from tensorferry.files.mar import batch_delay
from tensorferry.hosts.attachments import Attachments
from tensorferry.hosts.direct.host import DirectHost
from tensorferry.hosts.direct.registry import REMOVING, Registry
from tensorferry.hosts.exchange import Exchange
from tensorferry.hosts.torchserve import arrival, frontend, log, worker
from tensorferry.hosts.torchserve.batches import BatchHost
from tensorferry.hosts.torchserve.context import batch_size_of, describe_batch, version_of
from tensorferry.hosts.torchserve.direct import ENTRY_POINTS, open_direct_path
from tensorferry.hosts.torchserve.foreign import FrontendExchange
from tensorferry.hosts.torchserve.frontend.limits import server_limits
from tensorferry.hosts.torchserve.frontend.settings import FrontendSettings
from tensorferry.hosts.torchserve.gate import Gate
from tensorferry.hosts.torchserve.held import HeldReplies
from tensorferry.hosts.torchserve.metrics import Metrics
from tensorferry.hosts.torchserve.reports import Reporter
from tensorferry.hosts.torchserve.threads import ThreadShare
from tensorferry.protocol import leases, notices
from tensorferry.wire.encoder import Message

_HELD_REPLIES = 4  # how many replies of the largest size may be held at once


class TorchServeHost(BatchHost):
    def __init__(self, context: Any) -> None:
        self._version = version_of(context)
        # Read before the model loads, as the file may be edited meanwhile.
        self._settings = FrontendSettings()
        delay = batch_delay(context.model_yaml_config or {}, batch_size_of(context))
        super().__init__(context, server_limits(self._settings), delay)
        self._threads = ThreadShare()
        worker.tune(context)

    def start(self) -> None:
        folder = worker.shared_folder(self.runner.folder)
        self._open_readers(Attachments(), owns_process=bool(worker.main_module()))
        self._held = HeldReplies(folder, _HELD_REPLIES * self.reply_limit.size)
        self._direct = open_direct_path(self, self._context, self._settings, folder)
        self._metrics = Metrics(self._context, self._version, Reporter(folder, self._facts()))
        self._gate, self._registry = Gate(folder), Registry(folder)
        if worker.main_module():
            worker.main_module().retrieve_msg = self._next_batch
        if any(name in self.runner.own_hooks for name in ENTRY_POINTS):  # these may raise
            arrival.keep_probes_apart(self._context)
        self._log_ready()

    def receive(self, data: Sequence[dict[str, Any]], context: Any) -> list[FrontendExchange]:
        exchanges = super().receive(data, context)
        if self._registry.is_draining_for(REMOVING):
            for exchange in exchanges:
                if exchange.answer is None and exchange.request.error is None:
                    exchange.request.fail(ModelNotFound("this version is being removed"))
        return exchanges

    def reply(self, exchanges: Sequence[FrontendExchange], context: Any) -> list[bytes]:
        if isinstance(self._direct, DirectHost):
            if any(exchange.options.values for exchange in exchanges):
                self._direct.decline_for_stream()
            elif any(exchange.request.batch_size for exchange in exchanges):
                self._direct.note_batch(time.monotonic() - self._batch_started)
        bodies = super().reply(exchanges, context)
        self.count(exchanges)
        return bodies

    def describe(self, ids: Sequence[str]) -> None:
        describe_batch(self._context, ids)

    def count(self, exchanges: Sequence[Exchange]) -> None:
        now = self.last_ended = time.monotonic()
        self._metrics.count(exchanges, now)
        self._threads.refresh(now)

    def device_failed(self) -> None:
        """Let the worker send this batch's replies, then exit as if the frontend had hung up."""
        log.write("the device has failed; this worker ends after its replies, to be restarted")
        if connection := getattr(self._context, "cl_socket", None):
            connection.shutdown(socket.SHUT_RD)

    def _facts(self) -> dict[str, Any]:
        return {
            "device": str(self.runner.handler.device),
            "shares_passes": bool(self.runner.batcher.plans),
            "direct": isinstance(self._direct, DirectHost),
        }

    def _next_batch(self, connection: socket.socket) -> Any:
        """Replaces the worker's wait for its next batch, to serve direct calls meanwhile."""
        self._gate.end_batch()
        if isinstance(self._direct, DirectHost):
            self._context.cl_socket = connection  # TorchServe sets it only with its first request
            self._direct.serve_until_readable(connection)
        batch = otf_message_handler.retrieve_msg(connection)
        self._gate.begin_batch()
        return batch

    def _lease(self) -> leases.Offer:
        return self._direct.offer() if isinstance(self._direct, DirectHost) else self._direct

    def _watch_caller(self, request_id: str) -> Callable[[], bool]:
        return frontend.watch_caller(request_id)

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
