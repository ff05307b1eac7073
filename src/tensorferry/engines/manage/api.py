"""A client of a server's management API."""

from __future__ import annotations

import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tensorferry.client import management
from tensorferry.client.loopback import KEY_FILE
from tensorferry.engines import settings as server_settings
from tensorferry.engines.info import ServerInfo
from tensorferry.errors import Error, ModelNotFound, listed, quoted, suggestion
from tensorferry.files.mar import version_order

Model = dict[str, Any]  # one version, as the server describes it

FAILURES = management.FAILURES
Refused = management.Refused

_TIMEOUT_S = 10


class Management:
    """Of the server that `serve` has started in `folder`, on this host."""

    sees_versions = True

    def __init__(self, settings: Mapping[str, str], folder: Path) -> None:
        bound = server_settings.bound_endpoint(settings, "management_address")
        uses_tls = settings["management_address"].startswith("https:")
        self._api = management.Api(bound, uses_tls, folder / KEY_FILE)
        is_torchserve = ServerInfo.read(folder).engine == "torchserve"
        self.sees_versions = not (is_torchserve and server_settings.shares_port(settings))

    def names(self) -> Iterator[str]:
        token = "0"
        while token:
            page = self.request("GET", "/models", {"next_page_token": token})
            yield from (model["modelName"] for model in page["models"])
            token = page.get("nextPageToken")

    def models(self) -> Iterator[Model]:
        """Every version of every model."""
        for name in self.names():
            yield from self.all_of(name)

    def all_of(self, name: str) -> list[Model]:
        if not self.sees_versions:
            raise Error(
                "on its inference_address, TorchServe takes a path with a version for a call; to "
                "manage this server, give it a management_address of its own"
            )
        found = self._get(name, "all")
        return sorted(found, key=lambda model: version_order(model["modelVersion"]))

    def versions(self, name: str) -> list[str]:
        return [model["modelVersion"] for model in self.all_of(name)]

    def find(self, name: str, version: str | None = None) -> Model | None:
        """That version, or the default one."""
        if version is not None:  # in a path, a version named "all" would mean every version
            return next((m for m in self.all_of(name) if m["modelVersion"] == version), None)
        found = self._get(name)
        return found[0] if found else None

    def describe(self, name: str, version: str | None = None) -> Model:
        if model := self.find(name, version):
            return model
        if versions := self.versions(name):
            raise ModelNotFound(f"{name} has no version {quoted(version)}, only {listed(versions)}")
        raise ModelNotFound(
            f"the server has no model {quoted(name)}{suggestion(name, self.names())}"
        )

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] = {},
        timeout: float | None = _TIMEOUT_S,
        while_waiting: Callable[[], object] | None = None,
        body: BinaryIO | None = None,
    ) -> Any:
        given = {name: str(value) for name, value in query.items() if value is not None}
        text = urllib.parse.urlencode(given, errors="surrogateescape")
        target = f"{path}?{text}" if text else path
        return self._api.request(method, target, timeout, while_waiting, body)

    def _get(self, name: str, *version: str) -> list[Model]:
        if not management.can_be_name(name):
            return []
        return list(self.request("GET", management.path(name, *version)))


class RemoteManagement(Management):
    """Of a server on any host."""

    def __init__(self, api: management.RemoteApi) -> None:
        self._api = api


def own_facts(model: Model) -> dict[str, Any]:
    """What the native server adds to a version's description. Empty on TorchServe."""
    return dict(model.get("tensorferry", {}))


def path_of(model: Model) -> str:
    return management.path(model["modelName"], model["modelVersion"])
