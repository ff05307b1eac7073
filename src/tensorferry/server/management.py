"""A client of the management API of a TorchServe that this process started."""

from __future__ import annotations

import contextlib
import http.client
import json
import ssl
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorferry.server import settings as server_settings

# What a call raises while the frontend is starting, stopping or short of memory.
FAILURES = (OSError, ValueError, http.client.HTTPException)

_TIMEOUT_S = 10


class Management:
    def __init__(self, settings: Mapping[str, str], key_file: Path) -> None:
        self._settings = settings
        self._key_file = key_file

    def models(self) -> Iterator[dict[str, Any]]:
        """Every version of every model, as describe gives it."""
        token = "0"
        while token:
            page = self.request("GET", f"/models?next_page_token={token}")
            for model in page["models"]:
                yield from self.request("GET", f"/models/{model['modelName']}/all")
            token = page.get("nextPageToken")

    def request(self, method: str, path: str) -> Any:
        """The answer, which is empty for a model that is not there."""
        headers = {}
        with contextlib.suppress(FileNotFoundError):  # keys are off
            keys = json.loads(self._key_file.read_bytes())
            headers["Authorization"] = f"Bearer {keys['management']['key']}"
        with contextlib.closing(self._connect()) as connection:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            if reply.status == http.client.NOT_FOUND:
                return []
            if reply.status >= http.client.BAD_REQUEST:
                raise http.client.HTTPException(reply.reason)
            return json.load(reply)

    def _connect(self) -> http.client.HTTPConnection:
        host, port = server_settings.endpoint(self._settings, "management_address")
        host = "127.0.0.1" if host == "0.0.0.0" else host
        if not self._settings["management_address"].startswith("https:"):
            return http.client.HTTPConnection(host, port, timeout=_TIMEOUT_S)
        # The listener is our own child, whose certificate may bear any name or be self-signed.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_S, context=context)
