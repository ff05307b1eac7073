"""A client's couriers, one for each model on each replica, and the memory that they share."""

from __future__ import annotations

import os
import sys

from tensorferry.client.courier import Courier
from tensorferry.client.direct.dialer import Dialer
from tensorferry.client.direct.holder import LeaseHolder, Reach
from tensorferry.client.direct.renewals import Renewals
from tensorferry.client.direct.transport import DirectTransport
from tensorferry.client.grpc.channels import Credentials
from tensorferry.client.pool import Pool
from tensorferry.client.replicas import Replica
from tensorferry.client.route import Route
from tensorferry.client.runtimes import Runtime
from tensorferry.wire.buffers import Buffers
from tensorferry.wire.tensors import Arrays

_MAX_COURIERS = 1024


class Couriers:
    """The arguments are the client's."""

    def __init__(
        self,
        runtime: Runtime,
        credentials: Credentials,
        shared_memory: bool | None,
        direct: bool | None,
        max_reply_bytes: int,
        arrays: Arrays,
    ) -> None:
        self._runtime, self._credentials, self._limit = runtime, credentials, max_reply_bytes
        self._shared_memory, self._direct, self._arrays = shared_memory, direct, arrays
        self._pool, self._buffers = Pool(), Buffers()
        self._known: dict[tuple[Replica, str, str], Courier] = {}

    def get(self, replica: Replica, model: str, version: str) -> Courier:
        key = replica, model, version
        if courier := self._known.get(key):
            return courier
        if len(self._known) >= _MAX_COURIERS:
            self._known = {}  # one call rebuilds what a route knew
        return self._known.setdefault(key, self._new(replica))

    def close(self) -> None:
        known, self._known = self._known, {}
        for courier in list(known.values()):
            courier.direct.close()
        self._pool.close()
        self._buffers.clear()

    def _new(self, replica: Replica) -> Courier:
        may_be_local, uses_tls = self._shared_memory is not False, bool(self._credentials)
        reach = Reach(replica.host, may_be_local, uses_tls, self._obstacle())
        route = Route(self._shared_memory, self._direct, LeaseHolder(reach))
        dialer = Dialer(self._runtime, reach, self._credentials, replica.server_name)
        direct = DirectTransport(dialer, self._buffers, self._limit)
        renewals = Renewals(self._runtime)
        return Courier(route, replica.grpc, direct, self._pool, renewals, self._limit, self._arrays)

    def _obstacle(self) -> str | None:
        if self._direct is False:
            return "it is turned off"
        if sys.platform == "win32":
            return "it does not work on Windows"
        if self._credentials and not isinstance(self._credentials, (bool, str, os.PathLike)):
            return "with TLS it needs credentials= to be a file or True"
        return None
