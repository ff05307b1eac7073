"""Requests to a server's management API, over HTTP."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import select
import socket
import ssl
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from tensorferry import sockets
from tensorferry.client.loopback import Endpoint
from tensorferry.errors import Error, Unauthorized, printable
from tensorferry.protocol.keys import checked_key

# What a request raises while the frontend is starting, stopping or short of memory.
FAILURES = (OSError, ValueError, http.client.HTTPException)

_POLL_S = 0.1
_PART_BYTES = 2**20


class Refused(Error, http.client.HTTPException):
    status = 0


class Api:
    """Of a server that this user has started on this host."""

    def __init__(self, bound: Endpoint, uses_tls: bool, key_file: Path) -> None:
        self._host = "127.0.0.1" if bound.ip in ("0.0.0.0", "::") else bound.ip
        self._port = bound.port
        self._tls = _trusting_any() if uses_tls else None
        self._server_name: str | None = None
        self._key_file = key_file

    def request(
        self,
        method: str,
        path: str,
        timeout: float | None,
        while_waiting: Callable[[], object] | None = None,
        body: BinaryIO | None = None,
    ) -> Any:
        """The parsed reply. A GET for a model that does not exist returns an empty list.

        `while_waiting` is called now and then, and may raise to hang up.
        """
        headers = {"Authorization": f"Bearer {key}"} if (key := self._key()) else {}
        if body:
            headers["Content-Type"] = "application/zip"
            headers["Content-Length"] = str(os.fstat(body.fileno()).st_size)
        with contextlib.closing(self._connect(timeout)) as connection:
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):  # its reply may say why
                connection.request(method, path, body, headers)
            while while_waiting and not select.select([connection.sock], [], [], _POLL_S)[0]:
                while_waiting()
            reply = connection.getresponse()
            content = reply.read()
        if reply.status == http.client.NOT_FOUND and method == "GET":
            return []
        if reply.status >= http.client.BAD_REQUEST:
            raise _refusal(reply, content)
        return json.loads(content)

    def _key(self) -> str | None:
        try:
            return _key_in(self._key_file)
        except FileNotFoundError:  # keys are off
            return None

    def _connect(self, timeout: float | None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self._host, self._port, blocksize=_PART_BYTES)
        link = socket.create_connection((self._host, self._port), timeout)
        sockets.tune(link)
        link.settimeout(timeout)
        if self._tls:
            link = self._tls.wrap_socket(link, server_hostname=self._server_name)
        connection.sock = link
        connection.auto_open = 0  # which would be without TLS
        return connection


class RemoteApi(Api):
    """Of a server on any host. Its certificate has to be valid for `server_name`, or its host."""

    def __init__(
        self,
        place: Endpoint,
        key_file: Path,
        tls: ssl.SSLContext | None,
        server_name: str | None,
    ) -> None:
        super().__init__(place, False, key_file)
        self._tls = tls
        self._server_name = server_name or place.ip

    def _key(self) -> str:
        return _key_in(self._key_file)


def _key_in(path: Path) -> str:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content)).strip()
        return checked_key(json.loads(text)["management"]["key"] if text[:1] == "{" else text)
    except (ValueError, LookupError, TypeError, RecursionError, Unauthorized):
        raise _BadKeyFile(
            f"{printable(str(path))} is neither one key of printable ASCII without spaces, nor a "
            'key_file.json with a "management" key'
        ) from None


class _BadKeyFile(Unauthorized, ValueError):
    """One of `FAILURES`, as a server that is starting may not have written all of the file."""


def _trusting_any() -> ssl.SSLContext:
    """The server is known by its address. Its certificate may have any name or be self-signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


def _refusal(reply: http.client.HTTPResponse, content: bytes) -> Refused:
    try:
        answer = json.loads(content)
        text = str(answer.get("message", reply.reason))
        text = text if "engine" in answer else f"TorchServe refused: {printable(text)}"
    except (ValueError, AttributeError):  # as from a proxy
        text = printable(f"the request was refused with {reply.status} {reply.reason}")
    refusal = Refused(text)
    refusal.status = reply.status
    return refusal


def path(*parts: str) -> str:
    escaped = (urllib.parse.quote(part, "", errors="replace") for part in parts)
    # TorchServe treats any path that contains "/token", such as that of a model named "tokenizer",
    # as a request for a new key.
    return "/".join(["/models", *escaped]).replace("/token", "/%74oken")


def can_be_name(name: str) -> bool:
    """TorchServe decodes a path before splitting it, so even an escaped slash would not work."""
    return bool(name) and "/" not in name
