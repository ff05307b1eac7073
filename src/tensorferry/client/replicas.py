"""Which server a call goes to, and by which transport."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from tensorferry.client.addresses import Peer, Resolver
from tensorferry.client.call import Call
from tensorferry.client.direct.dialer import Dialer, NotOffered
from tensorferry.client.direct.transport import DirectTransport
from tensorferry.client.grpc.channels import Channels
from tensorferry.client.grpc.rpcs import Rpcs
from tensorferry.client.grpc.transport import GrpcTransport
from tensorferry.client.memory import Memory
from tensorferry.client.retries import RULES, Forget, NotSent, Skip
from tensorferry.client.tls import Tls
from tensorferry.client.transport import Transport
from tensorferry.errors import Unavailable

T = TypeVar("T")
Attempt = Callable[[Transport], Awaitable[T]]  # one try of a call

_SKIP_S = 1.0
_LONGEST_SKIP_S = 120.0
_LOOK_UP_EVERY_S = 30.0
_FIRST_FALLBACK_S = 5.0
_LONGEST_FALLBACK_S = 600.0


class Replica:
    """One server and its two transports. It uses the direct protocol until that is refused:

        On       When                                         It uses
        direct   the server is certain not to offer that      gRPC, for ten minutes
        direct   the server hangs up, and may just be down    gRPC, for 5 s, doubled each time
        gRPC     that time has passed, or a connection fails  direct

    `use_direct` is the client's `direct`. True makes a refusal an error, and False means gRPC.
    """

    unhealthy_until = 0.0
    timeouts = 0  # in a row

    def __init__(
        self, peer: Peer, direct: DirectTransport, grpc: GrpcTransport, use_direct: bool | None
    ) -> None:
        self.peer = peer
        self.direct = direct
        self.grpc = grpc
        self._use_direct = use_direct
        self._grpc_until = math.inf if use_direct is False else 0.0
        self._fallback_s = 0.0

    async def make(self, attempt: Attempt[T]) -> T:
        if self._grpc_until:
            if time.monotonic() < self._grpc_until:
                return await attempt(self.grpc)
            self._grpc_until = 0.0
        try:
            result = await attempt(self.direct)
        except NotOffered as refusal:  # nothing of the call has been sent
            self._fall_back(refusal)
        else:
            self._fallback_s = 0.0
            return result
        return await attempt(self.grpc)

    def forget_protocol(self) -> None:
        if self._use_direct is not False:
            self._grpc_until = self._fallback_s = 0.0

    def skip(self, how: Skip) -> None:
        now = time.monotonic()
        if how is Skip.LONGER and now >= self.unhealthy_until:
            self.timeouts += 1
        self.unhealthy_until = now + min(_SKIP_S * 4 ** min(self.timeouts, 4), _LONGEST_SKIP_S)

    def _fall_back(self, refusal: NotOffered) -> None:
        if self._use_direct:
            kind = Unavailable if refusal.is_certain else NotSent
            raise kind(
                f"direct=True, but {refusal}. Leave out direct=True to use gRPC. In place of "
                "TorchServe, which has no direct protocol, run "
                "`tensorferry serve --ts-config config.properties`"
            ) from None
        if not self._grpc_until:  # calls that fail together count once
            self._fallback_s = min(2 * self._fallback_s or _FIRST_FALLBACK_S, _LONGEST_FALLBACK_S)
        seconds = _LONGEST_FALLBACK_S if refusal.is_certain else self._fallback_s
        self._grpc_until = time.monotonic() + seconds


class Replicas:
    """The replicas take turns, except for those that have just failed."""

    def __init__(
        self,
        resolver: Resolver,
        channels: Channels,
        tls: Tls,
        memory: Memory,
        use_direct: bool | None,
    ) -> None:
        self._resolver = resolver
        self._channels = channels
        self._tls = tls
        self._memory = memory
        self._use_direct = use_direct
        self._turns = itertools.count()
        self._has_names = bool(resolver.names)
        self._look_up_at = 0.0
        self._by_peer: dict[Peer, Replica] = {}  # also those that a name has lately lost
        self._update()

    async def pick(self, call: Call, tried: Collection[object] = ()) -> Replica:
        if call.replica:
            return call.replica  # type: ignore[no-any-return]
        if self._has_names and (not self._all or time.monotonic() >= self._look_up_at):
            await self._look_up()
        call.has_replicas = len(self._all) > 1
        if not call.has_replicas:
            return self._all[0]
        now = time.monotonic()
        untried = [replica for replica in self._all if replica not in tried] or self._all
        healthy = [replica for replica in untried if replica.unhealthy_until <= now] or untried
        return healthy[next(self._turns) % len(healthy)]

    def behind(self, transport: DirectTransport) -> Replica:
        return next(each for each in self._by_peer.copy().values() if each.direct is transport)

    def has_other_than(self, tried: Collection[object]) -> bool:
        return any(replica not in tried for replica in self._all)

    def note(self, failure: Exception, replica: Replica, call: Call) -> None:
        """Act on what a failed try says about its replica."""
        rule = RULES[type(failure)]
        if rule.forget is not Forget.NOTHING:
            replica.grpc.route(call).forget()
        if rule.forget is Forget.SERVER:
            replica.forget_protocol()
            self._resolver.follow_localhost(replica.peer)
            self._update()
        if rule.skip is not Skip.NO:
            replica.skip(rule.skip)
            self._look_up_at = min(self._look_up_at, time.monotonic() + _SKIP_S)

    async def close(self) -> None:
        await self._channels.close()
        for replica in self._by_peer.copy().values():
            replica.direct.close()

    async def _look_up(self) -> None:
        self._look_up_at = time.monotonic() + _LOOK_UP_EVERY_S
        lost = self._by_peer.keys() - self._resolver.peers  # their last calls have had time to end
        await self._resolver.look_up(self._channels.runtime)
        self._update()
        for peer in lost:
            self._by_peer.pop(peer, None)
        for target in {peer.target for peer in lost} - {each.peer.target for each in self._all}:
            await self._channels.disconnect(target)

    def _update(self) -> None:
        self._all = [self._by_peer.get(peer) or self._add(peer) for peer in self._resolver.peers]

    def _add(self, peer: Peer) -> Replica:
        direct = DirectTransport(Dialer(self._channels.runtime, peer, self._tls), self._memory)
        grpc = GrpcTransport(Rpcs(self._channels, peer), self._memory)
        replica = self._by_peer.setdefault(peer, Replica(peer, direct, grpc, self._use_direct))
        if self._channels.closed:
            replica.direct.close()
        return replica
