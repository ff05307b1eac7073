"""Translates TorchServe's settings for Ray, and refuses those that have no equivalent."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorferry.engines import settings as server_settings
from tensorferry.engines import store
from tensorferry.engines.native.config import Config
from tensorferry.engines.native.launcher import bare_config
from tensorferry.errors import Error, quoted, suggestion
from tensorferry.files.mar import DEFAULT_DELAY, FRONTEND_ONLY_KEYS, ArchiveFacts, batch_delay
from tensorferry.protocol.calls import Limits, Model
from tensorferry.protocol.notices import USUAL_LIMIT_BYTES

NAME = "ray"
NO_SHARING = "the server runs on Ray, which may take a call to any node"
KEYS_OFF = server_settings.KEYS_OFF
GRPC_HOST = "grpc_inference_address"
LISTENERS = (server_settings.GRPC_PORT, GRPC_HOST, server_settings.HTTP_ADDRESS, "metrics_address")

_T = TypeVar("_T")
_NUMBERS = {  # with TorchServe's defaults, for those that config.properties leaves out
    "max_request_size": None,
    "max_response_size": None,
    "default_workers_per_model": None,
    "job_queue_size": 100,
    "default_response_timeout": 120,
    "default_startup_timeout": 120,
}
_UNSUPPORTED_ARCHIVE_KEYS = (*FRONTEND_ONLY_KEYS, "deviceIds")
_SEE = "docs/ray.md lists what does"
_HEALTH_CHECK_S = 2  # Ray replaces a replica only once a check has failed


class Settings(NamedTuple):
    numbers: dict[str, int]
    has_keys: bool
    listeners: dict[str, str]  # those that were given

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Settings:
        given = {key: value for key, value in given.items() if value is not None}
        listeners = {key: str(given.pop(key)) for key in LISTENERS if key in given}
        for key, text in listeners.items():
            if text.startswith("https:"):
                raise Error(f"{key}: TLS does not carry over to Ray; put a proxy in front of Ray")
        for key in given:
            if key not in (*_NUMBERS, KEYS_OFF):
                hint = suggestion(key, [*_NUMBERS, *LISTENERS, KEYS_OFF])
                raise Error(f"the setting {quoted(key)} does not carry over to Ray{hint}; {_SEE}")
        texts = {key: str(value) for key, value in {**_NUMBERS, **server_settings.tuned()}.items()}
        texts |= {key: str(value).strip().lower() for key, value in given.items()}
        for key in _NUMBERS:
            if not re.fullmatch("[1-9][0-9]{0,17}", texts[key]):
                raise Error(f"setting {key}: expected 1 or more, got {quoted(texts[key])}")
        if texts[KEYS_OFF] not in ("true", "false"):
            raise Error(
                f"setting {KEYS_OFF}: expected true or false, got {quoted(texts[KEYS_OFF])}"
            )
        numbers = {key: int(texts[key]) for key in _NUMBERS}
        return cls(numbers, texts[KEYS_OFF] == "false", listeners)

    @property
    def limits(self) -> Limits:
        request, response = (self.numbers[f"max_{name}_size"] for name in ("request", "response"))
        return Limits(request, response, max(response, USUAL_LIMIT_BYTES))

    def for_front(self) -> Config:
        """With no key and no management API."""
        numbers = {key: str(number) for key, number in self.numbers.items()}
        config = bare_config({**server_settings.tuned(), **numbers, **self.listeners})
        return dataclasses.replace(config, no_sharing=NO_SHARING)


class Deployment(NamedTuple):
    """One archive, as Ray is to run it."""

    archive: ArchiveFacts
    model: Model
    is_default: bool
    min_replicas: int
    max_replicas: int
    queue_size: int

    @property
    def name(self) -> str:
        """The default version has the bare name, so that a new one gets a rolling update."""
        version = re.sub(r"[^\w.+-]", lambda char: f"%{ord(char[0]):02x}", self.model.version)
        return self.model.name if self.is_default else f"{self.model.name}@{version}"


class Cluster(NamedTuple):
    gpus: int
    is_local: bool  # a local Ray cannot grow, so the maximum number of replicas has to fit


def plan(
    archives: Sequence[ArchiveFacts],
    settings: Settings,
    sizes: Mapping[str, int],
    default_versions: Mapping[str, object],
) -> list[Deployment]:
    defaults = store.default_versions(archives, default_versions, {})
    return [_deployment(a, settings, sizes, defaults[a.name] == a.version) for a in archives]


def by_name_and_version(
    deployments: Sequence[Deployment], value_of: Callable[[Deployment], _T]
) -> dict[str, dict[str, _T]]:
    """A default version is also listed under "", for calls that name no version."""
    table: dict[str, dict[str, _T]] = {}
    for each in deployments:
        versions = [each.model.version, *([""] if each.is_default else [])]
        table.setdefault(each.model.name, {}).update(dict.fromkeys(versions, value_of(each)))
    return table


def options_for(each: Deployment, together: Sequence[Deployment], where: Cluster) -> dict[str, Any]:
    """The arguments of `serve.deployment`. A Serve config can override them."""
    gpus = 0.0
    if _needs_gpu(each, where):
        users = [other for other in together if _needs_gpu(other, where)]
        count = sum(user.max_replicas if where.is_local else user.min_replicas for user in users)
        # Replicas share the GPUs, as TorchServe's workers do. Ray counts GPUs in units of 0.0001.
        gpus = 10_000 // (math.ceil(count / where.gpus) if where.gpus else 1) / 10_000
    batch_size = each.model.batch_size
    options: dict[str, Any] = {
        "name": each.name,
        "ray_actor_options": {"num_cpus": 0 if where.is_local else 1, "num_gpus": gpus},
        # Queue calls outside the replicas, so that they neither die with one nor wait behind its
        # slow call. With batching, the next batch has to fill while the current one runs.
        "max_ongoing_requests": 2 * batch_size if batch_size > 1 else 1,
        "health_check_period_s": _HEALTH_CHECK_S,
        "graceful_shutdown_timeout_s": each.model.response_timeout,
        "max_constructor_retry_count": 1 if where.is_local else 3,
        # An update starts the new replica first, unless that would wait for a spare GPU.
        "max_surge_percent": 0 if gpus else 25,
    }
    if each.min_replicas == each.max_replicas:
        return {**options, "num_replicas": each.min_replicas}
    bounds = {"min_replicas": each.min_replicas, "max_replicas": each.max_replicas}
    return {**options, "autoscaling_config": {**bounds, "target_ongoing_requests": 2 * batch_size}}


def wants_more_gpus(deployments: Sequence[Deployment], where: Cluster) -> bool:
    """Whether a model would get a GPU, or a larger share of one, if the cluster had more."""
    shares = [
        options_for(each, deployments, where)["ray_actor_options"]["num_gpus"]
        for each in deployments
        if _device_type(each) != "cpu"
    ]
    return not where.is_local and any(share < 1 for share in shares)


def _deployment(
    archive: ArchiveFacts, settings: Settings, sizes: Mapping[str, int], is_default: bool
) -> Deployment:
    config = archive.config
    numbers = settings.numbers
    if key := next((key for key in _UNSUPPORTED_ARCHIVE_KEYS if config.get(key)), None):
        raise Error(f"{archive.path} sets {key}, which does not carry over to Ray; {_SEE}")

    def number(key: str, default: int) -> int:
        """Ignores a value that is not a positive integer, as TorchServe does."""
        value = config.get(key)
        return value if type(value) is int and value > 0 else default

    least = sizes.get("workers") or number("minWorkers", numbers["default_workers_per_model"])
    most = sizes.get("workers") or max(number("maxWorkers", least), least)
    batch_size = sizes.get("batch_size") or number("batchSize", 1)
    delay = batch_delay(DEFAULT_DELAY | config if "batch_size" in sizes else config, batch_size)
    model = Model(
        archive.name,
        archive.version,
        archive.checksum,
        batch_size,
        delay,
        number("startupTimeout", numbers["default_startup_timeout"]),
        number("responseTimeout", numbers["default_response_timeout"]),
        settings.limits,
    )
    queue_size = number("jobQueueSize", numbers["job_queue_size"])
    return Deployment(archive, model, is_default, least, most, queue_size)


def _needs_gpu(deployment: Deployment, where: Cluster) -> bool:
    """A cluster with no GPUs may add some by autoscaling, if an archive asks for one."""
    kind = _device_type(deployment)
    return kind != "cpu" if where.gpus else kind == "gpu" and not where.is_local


def _device_type(deployment: Deployment) -> str:
    return str(deployment.archive.config.get("deviceType")).lower()
