"""Reaches a native server on any host, by its management address and key."""

from __future__ import annotations

import http
import re
from pathlib import Path
from typing import NamedTuple

from tensorferry.client.loopback import Endpoint, is_loopback
from tensorferry.client.management import RemoteApi
from tensorferry.client.tls import Tls
from tensorferry.engines.info import ServerInfo
from tensorferry.engines.manage.api import Management, Refused, RemoteManagement
from tensorferry.errors import Error, Unauthorized, printable, quoted

_ADDRESS = re.compile(r"(?:(https?)://)?\[?([^/\s]+?)\]?:([0-9]{1,5})/?")
_KEY_REFUSED = (http.HTTPStatus.BAD_REQUEST, http.HTTPStatus.UNAUTHORIZED)
_WHICH_PORT = "the server's management port, which is usually 8081"


class Remote(NamedTuple):
    address: str
    key_file: Path
    ca_file: Path | None = None
    certificate: Path | None = None
    server_name: str | None = None

    def connect(self) -> tuple[Management, ServerInfo]:
        """Also tries the key, so that no archive is sent in vain."""
        api = RemoteManagement(self._api())
        try:
            about = api.request("GET", "/tensorferry")
        except Refused as refusal:
            if refusal.status not in _KEY_REFUSED:
                raise
            text = (
                f"{self.address} refused the key in {self.key_file}. Give the management key, "
                f"which is new at each start, and the address of {_WHICH_PORT}"
            )
            raise Unauthorized(printable(text)) from None
        if not isinstance(about, dict) or about.get("engine") != "native":
            text = f"{self.address} is no native server's management API; give {_WHICH_PORT}"
            raise Error(printable(text))
        settings = {"enable_model_api": str(about.get("enable_model_api"))}
        return api, ServerInfo("native", settings, {})

    def _api(self) -> RemoteApi:
        match = _ADDRESS.fullmatch(self.address.strip())
        if match is None or int(match[3]) >= 2**16:
            raise Error(f"expected an address such as HOST:8081, got {quoted(self.address)}")
        asks_for_tls = self.ca_file or self.certificate or self.server_name
        if asks_for_tls and match[1] == "http":
            raise Error("the options for TLS cannot be used with an http:// address")
        uses_tls = asks_for_tls or match[1] == "https"
        context = Tls(self.ca_file or True, self.certificate).context if uses_tls else None
        place = Endpoint(match[2], int(match[3]))
        if not (uses_tls or match[1] or is_loopback(str(place))):
            text = (
                f"the management key would go to {place} unencrypted. Give https://{place}, "
                f"or on a network that you trust, http://{place}"
            )
            raise Error(printable(text))
        return RemoteApi(place, self.key_file, context, self.server_name)
