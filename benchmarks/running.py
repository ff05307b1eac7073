"""The processes of a running server, native or TorchServe."""

from __future__ import annotations

import json
import urllib.request

import psutil

import tensorferry


def key(server: tensorferry.Server, kind: str = "inference") -> str:
    return str(json.loads(server.key_file.read_text())[kind]["key"])


def authorization(server: tensorferry.Server) -> dict[str, str]:
    return {"authorization": f"Bearer {key(server)}"}


def port(address: str) -> int:
    return int(address.rpartition(":")[2])


def front(server: tensorferry.Server) -> psutil.Process:
    """The process that takes the calls. On TorchServe, that is the JVM."""
    first = psutil.Process(server._process.pid)
    if server.engine == "native":
        return first
    return next(child for child in first.children(recursive=True) if child.name() == "java")


def processes(server: tensorferry.Server) -> list[psutil.Process]:
    """The front, and then all that it has started."""
    first = front(server)
    return [first, *first.children(recursive=True)]


def workers(server: tensorferry.Server, model: str) -> list[psutil.Process]:
    """The ready workers of the model's default version."""
    headers = {"Authorization": f"Bearer {key(server, 'management')}"}
    request = urllib.request.Request(f"{server.management_address}/models/{model}", None, headers)
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=60) as response:
        [version] = json.load(response)
    pids = [worker["pid"] for worker in version["workers"] if worker["status"] == "READY"]
    return [process for process in processes(server) if process.pid in pids]


def cpu_seconds(group: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in group)
