"""What the native server is started with, and what it makes of an archive's own settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.engines.native.state.restoring import Start
from tensorferry.files.mar import DEFAULTED, FRONTEND_ONLY_KEYS, ArchiveFacts, without_tensorferry
from tensorferry.files.uses import uses_of
from tensorferry.protocol.calls import Limits, Model

NAME = "native"
CONFIG_FILE = "config.pickle"  # in the server's folder, which is its working folder
ERROR_FILE = "error"  # why the server could not start


class Listener(NamedTuple):
    host: str
    port: int
    uses_tls: bool


class Bounds(NamedTuple):
    """A version's workers. Between the two numbers, they follow the load."""

    least: int
    most: int

    @property
    def is_on_demand(self) -> bool:
        """With no worker, the version loads at its next call. (0, 0) refuses calls instead."""
        return self.least == 0 < self.most

    def as_choice(self) -> dict[str, int]:
        """In the form of `store.choices`."""
        has_range = self.most > self.least
        return {"workers": self.least, **({"max_workers": self.most} if has_range else {})}


STOPPED = Bounds(0, 0)


class SessionLimits(NamedTuple):
    most: int
    memory: int  # in bytes, for all of their state
    idle_seconds: float


@dataclasses.dataclass(frozen=True)
class Config:
    start: Start
    sizes: Mapping[str, int]  # the workers and the batch size, where the user has chosen them
    per_model: Mapping[str, Mapping[str, Mapping[str, Any]]]  # the setting `models`
    model_store: Path | None
    has_model_api: bool

    grpc: Listener
    http: Listener
    grpc_management: Listener
    management: Listener
    metrics: Listener | None
    certificate: tuple[str, str] | None  # its file, and its private key's
    client_ca_file: str | None
    cors: Mapping[str, str]  # headers for every HTTP response
    aliases: Mapping[tuple[str, str], str]  # as in `Options`
    connection_age: float  # in seconds, as are the other times
    connection_grace: float

    key_file: Path | None  # to write the keys to; None if keys are off
    key: str | Path | None  # the operator's inference key, or its file
    key_lifetime: float

    direct: bool
    no_sharing: str | None  # why callers cannot use shared memory
    limits: Limits
    sessions: SessionLimits
    queue_size: int

    workers: int
    initial_workers: int  # for a model that is registered with no number of its own
    idle_timeout: float  # after which a spare worker ends
    cores: int | None  # to divide among the workers; None if the user has set OMP_NUM_THREADS
    gpus: int | None  # the most to use
    response_timeout: float
    startup_timeout: float
    envelope: str
    default_handler: str
    limits_image_pixels: bool
    metrics_config: str
    hidden_variables: str  # a pattern for the environment variables that workers do not get


class Plan(NamedTuple):
    """How one archive is to be served."""

    model: Model
    workers: Bounds
    has_own_workers: bool  # the user or the archive gives a number
    is_exported: bool  # it holds a .pt2
    size: int  # the bytes of the archive's files
    queue_size: int
    gpus: tuple[int | None, Sequence[str]]  # the most to use, and those that the archive names
    uses: Sequence[str]  # the models that it calls


def obstacle_in(archive: ArchiveFacts) -> str | None:
    """Why only TorchServe can run the archive, if that is so."""
    key = next((key for key in FRONTEND_ONLY_KEYS if archive.config.get(key)), None)
    return key and f"{archive.path} sets {key}"


def plan(archive: ArchiveFacts, config: Config, chosen: Mapping[str, Any]) -> Plan:
    """`chosen` overrides the archive, whose config overrides the server's settings."""
    own = {k: v for k, v in archive.config.items() if k not in archive.config.get(DEFAULTED, ())}
    name = archive.name
    fallback = config.per_model.get(name, {}).get(archive.version, {})

    def number(choice: str, key: str) -> Any:
        """Ignores a value that is not a positive number, as TorchServe does."""
        given = (str(values.get(key)) for values in (own, fallback))
        numbers = (int(text) for text in given if text.isdecimal() and int(text))
        return chosen.get(choice) or next(numbers, None)

    batch_size = number("batch_size", "batchSize") or 1
    delay_ms = number("max_batch_delay", "maxBatchDelay") if batch_size > 1 else None
    model = Model(
        name,
        archive.version,
        archive.checksum,
        batch_size,
        (delay_ms or 0) / 1000,
        number("startup_timeout", "startupTimeout") or config.startup_timeout,
        number("response_timeout", "responseTimeout") or config.response_timeout,
        config.limits,
        chosen.get("handler") or archive.handler or config.default_handler,
        config.envelope,
        config.limits_image_pixels,
        config.metrics_config,
    )
    most_gpus = 0 if str(own.get("deviceType")).lower() == "cpu" else config.gpus
    ids = own.get("deviceIds")
    gpus = most_gpus, [str(n) for n in (ids if isinstance(ids, list) else [ids]) if n is not None]
    queue_size = number("", "jobQueueSize") or config.queue_size
    workers = _chosen_workers(chosen) or _own_workers(own, fallback, config.workers)
    usual = Bounds(config.workers, config.workers)
    is_exported = any(name.endswith(".pt2") for name in archive.files)
    size = sum(archive.files[name] for name in without_tensorferry(archive.files))
    has_workers = workers is not None
    uses = uses_of(archive.config)
    return Plan(model, workers or usual, has_workers, is_exported, size, queue_size, gpus, uses)


def _chosen_workers(chosen: Mapping[str, Any]) -> Bounds | None:
    if (least := chosen.get("workers")) is None:
        return None
    return Bounds(least, chosen.get("max_workers", least))


def _own_workers(own: Mapping[str, Any], fallback: Mapping[str, Any], usual: int) -> Bounds | None:
    def count(key: str) -> int | None:
        given = (str(values.get(key)) for values in (own, fallback))
        return next((int(text) for text in given if text.isdecimal()), None)

    least = count("minWorkers")
    most = count("maxWorkers") or 1
    if least is None:
        return Bounds(usual, most) if most > usual else None
    return Bounds(least, max(least, most))
