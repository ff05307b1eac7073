"""One model's deployment, as a supervisor sees it: where its replicas are, and how busy."""

from __future__ import annotations

import asyncio
import contextlib
import math
import random
import time
from typing import Any

from ray.serve.exceptions import DeploymentUnavailableError

from tensorferry.engines.ray.table import Demand, Place, Sighting

_ASK_ANYWAY_S = 30.0  # as a replica's options can change without a sign in the status
_ANSWER_S = 10.0
_AVERAGE_S = 3.0
_STAND_IN_S = 1.0  # no longer, as Ray's other calls to the replica wait behind it
_MAX_STAND_INS = 512


class Watch:
    status = ""
    running = 0  # replicas, by Ray's count

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.places: list[Place] = []
        self._is_stale = True
        self._asked_at = self._counted_at = time.monotonic()
        self._call_seconds = 0.0
        self._load = 0.0  # calls at once, on average
        self._stand_ins: list[asyncio.Future[None]] = []

    @property
    def is_steady(self) -> bool:
        return self.status == "HEALTHY" and self.running == len(self.places) and not self._is_stale

    def sighting(self) -> Sighting:
        is_current = self.places or not self.running
        return Sighting(self.places, self.status if is_current else "")

    def note(self, demand: Demand) -> None:
        self._call_seconds += demand.call_seconds
        self._is_stale |= demand.has_lost_a_replica

    async def find_replicas(self) -> None:
        if self.is_steady and time.monotonic() - self._asked_at < _ASK_ANYWAY_S:
            return
        self._is_stale = False
        self._asked_at = time.monotonic()
        answers = []
        if self.running or self.places:
            with contextlib.suppress(DeploymentUnavailableError):
                asking = self._handle.broadcast("place")
                answers = await asking.results_async(timeout_s=_ANSWER_S, return_exceptions=True)
        self.places = [each for each in answers if isinstance(each, Place)]

    def show_load(self) -> None:
        """Ray scales by the calls that pass its handles, and ours do not.

        So as many calls as the fronts have on average stand in for them, and do nothing.
        """
        now = time.monotonic()
        kept = math.exp((self._counted_at - now) / _AVERAGE_S)
        recent = self._call_seconds / max(now - self._counted_at, 1e-3)
        self._load = kept * self._load + (1 - kept) * recent
        self._call_seconds = 0
        self._counted_at = now
        if not self.places:  # one call is enough for Ray to start a replica
            self._keep_stand_ins(math.ceil(round(self._load, 2)))
        elif self.places[0].follows_load:
            # Rounded by chance, as several supervisors each see a part of the load.
            self._keep_stand_ins(math.floor(self._load + random.random()))
        else:
            self.stop()

    def stop(self) -> None:
        self._keep_stand_ins(0)

    def _keep_stand_ins(self, count: int) -> None:
        while len(self._stand_ins) > count:
            self._stand_ins.pop().cancel()
        while len(self._stand_ins) < min(count, _MAX_STAND_INS):
            self._stand_ins.append(asyncio.ensure_future(self._stand_in()))

    async def _stand_in(self) -> None:
        while True:
            call = self._handle.stand_in.remote(_STAND_IN_S)
            try:
                await call
            except asyncio.CancelledError:
                call.cancel()
                raise
            except Exception:  # its replica has died, or none can load
                await asyncio.sleep(_STAND_IN_S)
