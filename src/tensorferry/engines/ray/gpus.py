"""Notices GPUs that join a cluster after its application was planned, as they do on KubeRay."""

from __future__ import annotations

import time

import ray

_SETTLE_S = 10.0  # nodes tend to join together, and each new plan replaces the replicas


def count() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


class Newcomers:
    def __init__(self, planned: int | None) -> None:
        self._planned = planned
        self._seen = 0
        self._seen_at = time.monotonic()

    def check(self) -> int | None:
        """The number of GPUs, if it is time to plan again."""
        if self._planned is None:
            return None
        if (now := count()) != self._seen:
            self._seen = now
            self._seen_at = time.monotonic()
        if now <= self._planned or time.monotonic() - self._seen_at < _SETTLE_S:
            return None
        return now
