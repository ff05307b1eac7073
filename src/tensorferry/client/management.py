"""Requests to the management API of a server that this user has started on this host."""

from __future__ import annotations

import contextlib
import http.client
import json
import select
import ssl
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tensorferry.client.loopback import Endpoint
from tensorferry.errors import Error, printable

# What a request raises while the frontend is starting, stopping or short of memory.
FAILURES = (OSError, ValueError, http.client.HTTPException)

_POLL_S = 0.1


class Refused(Error, http.client.HTTPException):
    status = 0


class Api(NamedTuple):
    bound: Endpoint
    uses_tls: bool
    key_file: Path

    def request(
        self,
        method: str,
        path: str,
        timeout: float | None,
        while_waiting: Callable[[], object] | None = None,
    ) -> Any:
        """The parsed reply. A GET for a model that does not exist returns an empty list.

        `while_waiting` is called now and then, and may raise to hang up.
        """
        headers = {}
        with contextlib.suppress(FileNotFoundError):  # keys are off
            keys = json.loads(self.key_file.read_bytes())
            headers["Authorization"] = f"Bearer {keys['management']['key']}"
        with contextlib.closing(self._connect(timeout)) as connection:
            connection.request(method, path, headers=headers)
            while while_waiting and not select.select([connection.sock], [], [], _POLL_S)[0]:
                while_waiting()
            reply = connection.getresponse()
            answer = json.load(reply)
        if reply.status == http.client.NOT_FOUND and method == "GET":
            return []
        if reply.status >= http.client.BAD_REQUEST:
            text = str(answer.get("message", reply.reason))
            refusal = Refused(
                text if "engine" in answer else f"TorchServe refused: {printable(text)}"
            )
            refusal.status = reply.status
            raise refusal
        return answer

    def _connect(self, timeout: float | None) -> http.client.HTTPConnection:
        ip = "127.0.0.1" if self.bound.ip in ("0.0.0.0", "::") else self.bound.ip
        if not self.uses_tls:
            return http.client.HTTPConnection(ip, self.bound.port, timeout=timeout)
        # The server is known by its address. Its certificate may have any name or be self-signed.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return http.client.HTTPSConnection(ip, self.bound.port, timeout=timeout, context=context)


def path(*parts: str) -> str:
    escaped = (urllib.parse.quote(part, "", errors="replace") for part in parts)
    # TorchServe treats any path that contains "/token", such as that of a model named "tokenizer",
    # as a request for a new key.
    return "/".join(["/models", *escaped]).replace("/token", "/%74oken")


def can_be_name(name: str) -> bool:
    """TorchServe decodes a path before splitting it, so even an escaped slash would not work."""
    return bool(name) and "/" not in name
