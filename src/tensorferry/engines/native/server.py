"""The front's life: it opens its ports, loads the models, serves, and drains."""

from __future__ import annotations

import asyncio
import gc
import itertools
import logging
import ssl
import time

from tensorferry.engines.logs import READY_LINE
from tensorferry.engines.native.config import Config, Listener
from tensorferry.engines.native.management.api import Management
from tensorferry.engines.native.models import Models
from tensorferry.engines.native.ports import rpc
from tensorferry.engines.native.ports.health import Health
from tensorferry.engines.native.ports.listeners import Listeners
from tensorferry.engines.native.ports.management_routes import ManagementRoutes
from tensorferry.engines.native.ports.port import Port
from tensorferry.engines.native.ports.relay import Relays
from tensorferry.engines.native.ports.routes import Routes
from tensorferry.engines.native.ports.web import HttpServer, Route
from tensorferry.errors import Error
from tensorferry.front.keys import Keys
from tensorferry.wire.memory import return_freed_memory

_CHECK_S = 0.2
_CHECKS_PER_TRIM = 25
_POLL_S = 0.01
_NOTICE_S = 2.0  # for a balancer to see that the server is no longer ready
_IN_TRANSIT_S = 0.1  # for a call that was sent just before its connection was told to end
_TO_LEAVE_S = 1.0  # for gRPC's callers, as it cancels any call that comes once it is stopping
_log = logging.getLogger(__name__)


class Front:
    """On Ray it is not `is_managed`, and opens no port for the management API."""

    def __init__(self, models: Models, keys: Keys, *, is_managed: bool = True) -> None:
        self._config = config = models.config
        self._is_managed = is_managed
        self._listeners = listeners = Listeners()
        self._models = models
        self._keys = keys
        self._health = health = Health(models)
        relays = Relays("grpc.sock", listeners, models.transfers)
        self._port = Port(models, keys, health, listeners, relays)
        self._grpc = rpc.inference_server(models, keys, health, relays)
        self._routes = Routes(models, keys, health, listeners)
        inference: Route = self._routes.inference
        if is_managed and config.management == config.http:
            inference = ManagementRoutes(models, keys, listeners).beside(inference)
        self._http = HttpServer(inference, models.name, config, config.aliases)
        self._management_relays = Relays("management.sock", listeners, models.transfers)
        self._grpc_management = rpc.management_server(
            Management(models), keys, self._management_relays
        )

    async def serve(self) -> None:
        """Runs until it is cancelled. Raises if a port is taken or a model cannot load."""
        for line in self._config.start.lines:
            _log.info("%s", line)
        versions = await self._models.load_first()
        await self._listen()
        loading = asyncio.gather(*(each.settled() for each in versions if each.bounds.least))
        while not (await asyncio.wait([loading], timeout=_CHECK_S))[0]:
            self._check()
        loading.result()
        await self._models.preload()
        self._models.has_started = True
        gc.freeze()  # so that a collection does not hold up calls
        _log.info(READY_LINE)
        for turn in itertools.count(1):
            await asyncio.sleep(_CHECK_S)
            self._check()
            if turn % _CHECKS_PER_TRIM == 0:
                return_freed_memory()  # or it would keep for good what a burst of calls took

    async def drain(self, seconds: float) -> None:
        """Take no new connections, and give the calls that have come some time to finish."""
        deadline = time.monotonic() + seconds
        self._models.is_draining = True
        self._http.retire_connections()
        if self._health.is_watched:
            await asyncio.sleep(_NOTICE_S)
        for place in (self._config.grpc, self._config.http):
            self._listeners.close(place)
        self._http.retire_connections()
        self._port.is_closed = True
        for connection in list(self._port.connections):
            connection.retire()
        self._port.relays.retire()
        await asyncio.sleep(_IN_TRANSIT_S)
        stop_at = time.monotonic() + _TO_LEAVE_S
        while self._port.relays.open and time.monotonic() < stop_at:
            await asyncio.sleep(_POLL_S)
        stopping = asyncio.ensure_future(self._grpc.stop(seconds))
        while time.monotonic() < deadline and (self._is_busy() or not stopping.done()):
            await asyncio.sleep(_POLL_S)

    def _is_busy(self) -> bool:
        is_relaying = any(end.transport.get_write_buffer_size() for end in self._port.relays.open)
        is_direct = any(connection.is_busy for connection in self._port.connections)
        return is_relaying or is_direct or self._http.is_busy

    def _check(self) -> None:
        self._models.check()
        self._keys.refresh()

    async def _listen(self) -> None:
        config = self._config
        listen = self._listeners.listen
        await self._grpc.start()
        listen(
            config.grpc, _tls(config, ["h2", "http/1.1"], for_callers=True), self._port.protocol_for
        )
        listen(config.http, _tls(config, ["http/1.1"], for_callers=True), self._http.protocol_for)
        routes: list[tuple[Listener | None, Route]] = [(config.metrics, self._routes.metrics)]
        if self._is_managed:
            await self._grpc_management.start()
            relays = self._management_relays
            listen(config.grpc_management, _tls(config, ["h2"]), relays.protocol_for)
            if config.management != config.http:
                management = ManagementRoutes(self._models, self._keys, self._listeners)
                routes.append((config.management, management.answer))
        for place, route in routes:
            if place:
                server = HttpServer(route, self._models.name, config)
                listen(place, _tls(config, ["http/1.1"]), server.protocol_for)


def _tls(
    config: Config, protocols: list[str], *, for_callers: bool = False
) -> ssl.SSLContext | None:
    if config.certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(protocols)
    try:
        context.load_cert_chain(*config.certificate, password="")
    except OSError as error:
        raise Error(
            "expected certificate_file and private_key_file to be a PEM certificate and its key, "
            f"without a password: {error}"
        ) from None
    if for_callers and config.client_ca_file:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(config.client_ca_file)
        except OSError as error:
            raise Error(f"expected client_ca_file to hold PEM certificates: {error}") from None
    return context
