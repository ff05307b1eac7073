"""A client's couriers, and the memory that they share. A courier makes one try of a call.

Each replica has one for the direct protocol. If it does not offer that, it has one for each model.
"""

from __future__ import annotations

from typing import Union

from tensorferry.client.call import Call
from tensorferry.client.courier import GrpcCourier
from tensorferry.client.direct.courier import DirectCourier
from tensorferry.client.direct.dialer import Dialer
from tensorferry.client.replicas import Replica
from tensorferry.client.retries import NotSent
from tensorferry.client.route import Route
from tensorferry.client.runtimes import Runtime
from tensorferry.client.tls import Tls
from tensorferry.errors import Unavailable
from tensorferry.protocol.pool import Pool
from tensorferry.wire.buffers import Buffers
from tensorferry.wire.tensors import Arrays

Courier = Union[DirectCourier, GrpcCourier]

_MAX_COURIERS = 1024


class Couriers:
    """The arguments are the client's."""

    def __init__(
        self,
        runtime: Runtime,
        tls: Tls,
        shared_memory: bool | None,
        direct: bool | None,
        max_reply_bytes: int,
        arrays: Arrays,
    ) -> None:
        self._runtime = runtime
        self._tls = tls
        self._shared_memory = shared_memory
        self._direct = direct
        self._limit = max_reply_bytes
        self._arrays = arrays
        self._pool = Pool()
        self._buffers = Buffers()
        self.direct: dict[Replica, DirectCourier] = {}
        self._by_model: dict[tuple[Replica, str, str], GrpcCourier] = {}
        self._is_closed = False

    async def find(self, replica: Replica, call: Call) -> Courier:
        if self._is_closed:
            raise Unavailable("the client has been closed")
        if self._direct is not False:
            courier = self._direct_courier(replica)
            if courier.is_offered or (refusal := await courier.try_out(call)) is None:
                return courier
            if self._direct:
                courier.forget()
                raise (Unavailable if refusal.is_certain else NotSent)(
                    f"direct=True, but {refusal}"
                )
        return self.by_grpc(replica, call.model, call.version)

    def by_grpc(self, replica: Replica, model: str, version: str) -> GrpcCourier:
        if courier := self._by_model.get(key := (replica, model, version)):
            return courier
        if len(self._by_model) >= _MAX_COURIERS:
            self._by_model = {}  # one call rebuilds what a route knew
        route = Route(self._shared_memory)
        courier = GrpcCourier(route, replica.grpc, self._pool, self._limit, self._arrays)
        return self._by_model.setdefault(key, courier)

    def forget(self, replica: Replica, call: Call, failure: Exception) -> None:
        if by_grpc := self._by_model.get((replica, call.model, call.version)):
            by_grpc.route.forget()
        direct = self.direct.get(replica)
        if direct and not direct.is_offered and isinstance(failure, NotSent):
            direct.forget()

    def close(self) -> None:
        self._is_closed = True
        known, self.direct, self._by_model = self.direct, {}, {}
        for courier in list(known.values()):
            courier.close()
        self._pool.close()
        self._buffers.clear()

    def _direct_courier(self, replica: Replica) -> DirectCourier:
        if courier := self.direct.get(replica):
            return courier
        # A name's addresses change, and each old one would keep its connections.
        self.direct = {r: each for r, each in self.direct.copy().items() if r.is_listed}
        dialer = Dialer(self._runtime, replica, self._tls)
        memory = self._pool, self._buffers, self._shared_memory
        courier = DirectCourier(dialer, *memory, self._limit, self._arrays)
        return self.direct.setdefault(replica, courier)
