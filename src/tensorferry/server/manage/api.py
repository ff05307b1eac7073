"""A client of the management API of a TorchServe that `serve` started on this host."""

from __future__ import annotations

import contextlib
import http.client
import json
import ssl
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorferry.errors import Error, ModelNotFound, listed, printable, quoted, suggestion
from tensorferry.files.mar import version_order
from tensorferry.server import settings as server_settings
from tensorferry.server.state import KEY_FILE

Model = dict[str, Any]  # one version, as TorchServe describes it

# What a call raises while the frontend is starting, stopping or short of memory.
FAILURES = (OSError, ValueError, http.client.HTTPException)

_TIMEOUT_S = 10


class Refused(Error, http.client.HTTPException):
    pass


class Management:
    def __init__(self, settings: Mapping[str, str], folder: Path) -> None:
        self._settings = settings
        self._key_file = folder / KEY_FILE

    def names(self) -> Iterator[str]:
        token = "0"
        while token:
            page = self.request("GET", f"/models?next_page_token={token}")
            yield from (model["modelName"] for model in page["models"])
            token = page.get("nextPageToken")

    def models(self) -> Iterator[Model]:
        """Every version of every model."""
        for name in self.names():
            yield from self.all_of(name)

    def all_of(self, name: str) -> list[Model]:
        found = self.request("GET", _path(name, "all")) if _can_be_name(name) else []
        return sorted(found, key=lambda model: version_order(model["modelVersion"]))

    def versions(self, name: str) -> list[str]:
        return [model["modelVersion"] for model in self.all_of(name)]

    def find(self, name: str, version: str | None = None) -> Model | None:
        """That version, or the default one."""
        if version is not None:  # in a path, a version named "all" would mean every version
            return next((m for m in self.all_of(name) if m["modelVersion"] == version), None)
        found = self.request("GET", _path(name)) if _can_be_name(name) else []
        return found[0] if found else None

    def describe(self, name: str, version: str | None = None) -> Model:
        if model := self.find(name, version):
            return model
        if versions := self.versions(name):
            raise ModelNotFound(f"{name} has no version {quoted(version)}, only {listed(versions)}")
        raise ModelNotFound(
            f"the server has no model {quoted(name)}{suggestion(name, self.names())}"
        )

    def make_default(self, model: Model) -> None:
        self.request("PUT", f"{path_of(model)}/set-default")

    def set_workers(self, model: Model, count: int) -> None:
        self.request("PUT", f"{path_of(model)}?min_worker={count}&max_worker={count}", timeout=None)

    def request(self, method: str, path: str, timeout: float | None = _TIMEOUT_S) -> Any:
        """The parsed reply. A GET for a model that does not exist returns an empty list."""
        headers = {}
        with contextlib.suppress(FileNotFoundError):  # keys are off
            keys = json.loads(self._key_file.read_bytes())
            headers["Authorization"] = f"Bearer {keys['management']['key']}"
        with contextlib.closing(self._connect(timeout)) as connection:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            answer = json.load(reply)
        if reply.status == http.client.NOT_FOUND and method == "GET":
            return []
        if reply.status >= http.client.BAD_REQUEST:
            raise Refused(printable(f"TorchServe refused: {answer.get('message', reply.reason)}"))
        return answer

    def _connect(self, timeout: float | None) -> http.client.HTTPConnection:
        host, port = server_settings.endpoint(self._settings, "management_address")
        host = "127.0.0.1" if host == "0.0.0.0" else host
        if not self._settings["management_address"].startswith("https:"):
            return http.client.HTTPConnection(host, port, timeout=timeout)
        # `serve` started this server, and its certificate may have any name or be self-signed.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(host, port, timeout=timeout, context=context)


def path_of(model: Model) -> str:
    return _path(model["modelName"], model["modelVersion"])


def _path(*parts: str) -> str:
    escaped = (urllib.parse.quote(part, "", errors="replace") for part in parts)
    # TorchServe treats any path that contains "/token", such as that of a model named "tokenizer",
    # as a request for a new key.
    return "/".join(["/models", *escaped]).replace("/token", "/%74oken")


def _can_be_name(name: str) -> bool:
    """TorchServe decodes a path before splitting it, so even an escaped slash would not work."""
    return bool(name) and "/" not in name
