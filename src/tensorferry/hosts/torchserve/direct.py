"""Opens the direct path in a TorchServe worker, or says why it cannot be offered."""

from __future__ import annotations

import os
import ssl
from pathlib import Path
from typing import Any

from tensorferry.files.mar import DEFAULTED
from tensorferry.hosts.attachments import why_switched_off
from tensorferry.hosts.direct.host import Batching, DirectHost, ParentHost
from tensorferry.hosts.direct.listener import ListenerSettings
from tensorferry.hosts.direct.registry import FOLDER_NAME, Registry
from tensorferry.hosts.torchserve import log, worker
from tensorferry.hosts.torchserve.context import batch_size_of
from tensorferry.hosts.torchserve.frontend.limits import frontend_limit
from tensorferry.hosts.torchserve.frontend.settings import FrontendSettings
from tensorferry.protocol import leases

ENTRY_POINTS = ("handle", "preprocess", "inference", "postprocess")

# With these, the frontend does more than pass a batch to one process and wait for it.
_OTHER_MODES = ("parallelType", "asyncCommunication", "continuousBatching", "sequenceBatching")
_USUAL_QUEUE_SIZE = 100


def open_direct_path(
    parent: ParentHost, context: Any, settings: FrontendSettings, folder: Path
) -> DirectHost | leases.NoLease:
    config = context.model_yaml_config or {}
    if why := why_switched_off(leases.SWITCH) or _obstacle(parent.runner.own_hooks, config):
        return leases.NoLease(why)
    if folder.name != FOLDER_NAME:
        return leases.NoLease(
            "the workers cannot write to the model's folder, where they would share a secret"
        )
    delay = None if "maxBatchDelay" in config.get(DEFAULTED, ()) else config.get("maxBatchDelay")
    size = batch_size_of(context)
    batching = Batching(size, delay / 1000 if size > 1 and type(delay) is int else None)
    try:
        listening = _listener_settings(config, settings)
        host = DirectHost(parent, Registry(folder), listening, batching)
    except (OSError, ValueError) as error:
        log.write(f"there is no direct path: {error}")
        return leases.NoLease("the worker could not open its socket; the server's log says why")
    if listening.ports and host.worker.port is None:
        log.write("every direct port is taken, so other hosts cannot call this worker directly")
    return host


def _obstacle(own_hooks: Any, config: dict[str, Any]) -> str | None:
    for name in ENTRY_POINTS:
        if name in own_hooks:
            return f"the handler overrides {name}, which a direct call would bypass"
    if mode := next((name for name in _OTHER_MODES if config.get(name)), None):
        return f"the model's config sets {mode}"
    return None if worker.main_module() else "the handler is not in a TorchServe worker"


def _listener_settings(config: dict[str, Any], settings: FrontendSettings) -> ListenerSettings:
    ports = os.environ.get(leases.PORTS)
    address = settings.get("grpc_inference_address") if settings.are_certain else None
    queue_size = config.get("jobQueueSize") or settings.get("job_queue_size") or _USUAL_QUEUE_SIZE
    return ListenerSettings(
        (address or "127.0.0.1").strip(),
        leases.parse_ports(ports) if ports else (),
        _tls(settings),
        frontend_limit(settings, "max_request_size").size,
        int(queue_size),
    )


def _tls(settings: FrontendSettings) -> ssl.SSLContext | None:
    if (settings.get("enable_grpc_ssl") or "").strip().lower() != "true":
        return None
    certificate, key = settings.get("certificate_file"), settings.get("private_key_file")
    if not certificate or not key:
        raise ValueError(
            "enable_grpc_ssl is true, but certificate_file or private_key_file is not set"
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.folder / certificate, settings.folder / key, password="")
    return context
