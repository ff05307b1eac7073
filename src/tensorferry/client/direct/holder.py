"""A route's lease, and the workers that it has failed to reach. No I/O.

A call asks for a lease as it goes through TorchServe. While one is live, calls go straight to a
worker, and once it is half over they renew it in the background. If the server offers no lease
that this client can use, the client does not ask again for a while.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from tensorferry.protocol.leases import SECONDS, Lease, NoLease, Offer, Worker

_ASK_AGAIN_S = 5.0
_FIRST_UNREACHABLE_S = 5.0
_UNREACHABLE_S = 60.0  # once it has failed twice
_NOT_OFFERED = NoLease("the model's handler is not a TensorHandler, or is from tensorferry 0.1")


class Reach(NamedTuple):
    """How this client could get to a replica's workers."""

    host: str | None  # None if the channel is not tied to one server
    may_be_local: bool = True
    uses_tls: bool = False
    obstacle: str | None = None  # why this client cannot use the direct path at all


class LeaseHolder:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._unreachable: dict[Worker, tuple[float, str]] = {}  # until when, and why
        self.wants_own_channel = False  # one per server, as a lease is valid for only one
        self.forget()

    def forget(self) -> None:
        self._held: tuple[Lease | None, float] = None, -math.inf  # and when we asked for it
        self._ask_at = math.inf if self._reach.obstacle else 0.0
        self.obstacle = self._reach.obstacle
        self.is_confirmed = False  # the server has a direct path that should work for us

    def should_ask(self, now: float) -> bool:
        return now >= self._ask_at

    def live(self, now: float) -> Lease | None:
        lease, asked_at = self._held
        return lease if lease and now < asked_at + lease.seconds else None

    def needs_renewal(self, now: float) -> bool:
        lease, asked_at = self._held
        return lease is not None and now > asked_at + lease.seconds / 2

    def answered(self, offer: Offer | None, asked_at: float, now: float) -> None:
        if asked_at < self._held[1] or self._reach.obstacle:
            return  # a newer offer has arrived already, or this client cannot use any
        offer = self._usable(offer, now) if isinstance(offer, Lease) else offer or _NOT_OFFERED
        self._held = (offer if isinstance(offer, Lease) else None), asked_at
        self.is_confirmed = isinstance(offer, Lease) or offer.for_now
        self.obstacle = offer.why if isinstance(offer, NoLease) and not offer.for_now else None
        self._ask_at = 0.0 if self.is_confirmed else now + _ASK_AGAIN_S

    def cannot_reach(self, workers: Iterable[Worker], why: str, now: float) -> None:
        """Skip these workers for a while. A restarted worker has a new name, so is not skipped."""
        known = {w: note for w, note in self._unreachable.items() if now < note[0] + _UNREACHABLE_S}
        for worker in workers:
            until, _ = known.get(worker, (math.inf, why))
            known[worker] = now + (_UNREACHABLE_S if now >= until else _FIRST_UNREACHABLE_S), why
        self._unreachable = known
        lease, asked_at = self._held
        if lease and isinstance(rest := self._usable(lease, now), Lease):
            self._held = rest, asked_at
        else:
            self._held, self.is_confirmed = (None, asked_at), False

    def _usable(self, lease: Lease, now: float) -> Offer:
        if lease.tls != self._reach.uses_tls:
            return NoLease("only one of the client and the worker uses TLS")
        workers = [w for w in lease.workers if w.port or self._reach.may_be_local]
        if self._reach.host is None:
            self.wants_own_channel = any(worker.port for worker in workers)
            return NoLease("the address does not name one server")
        if not workers:
            return NoLease("the server opens no direct ports; start it with --direct-ports")
        notes = {worker: self._unreachable.get(worker, (now, "")) for worker in workers}
        if reachable := tuple(worker for worker in workers if now >= notes[worker][0]):
            return lease._replace(workers=reachable, seconds=min(lease.seconds, 5 * SECONDS))
        return NoLease(notes[workers[0]][1])
