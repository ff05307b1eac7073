"""What the parts of the application tell each other through Ray."""

from __future__ import annotations

from typing import NamedTuple

from tensorferry.engines.native.config import Config, Plan

APPLICATION = "tensorferry"
FRONTEND = "_frontend"  # no model's name can start like this


class Route(NamedTuple):
    """One version of a model."""

    deployment: str
    plan: Plan
    is_default: bool


class Table(NamedTuple):
    """What the application serves. During an update there are two, and the later one holds."""

    built_at: float
    routes: list[Route]
    config: Config
    key_digest: bytes | None  # a cluster gets only this, and not the key itself
    has_ports: bool  # of its own. Otherwise calls come only through Ray's proxies
    is_local: bool
    gpus: int | None  # that it was planned for, if more would change the plan


class Place(NamedTuple):
    """How to reach a replica, and what it runs."""

    host: str
    port: int
    secrets: tuple[bytes, bytes]  # what a front sends, and what the replica answers
    node: str
    version: str
    room: int  # how many calls it holds at once
    follows_load: bool
    has_tensor_handler: bool


class Sighting(NamedTuple):
    """One deployment, as last seen."""

    places: list[Place]
    status: str  # Ray's


class Demand(NamedTuple):
    """What a front asks of one deployment."""

    call_seconds: float  # summed over its calls, since the last time that it said
    has_lost_a_replica: bool
