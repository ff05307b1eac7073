"""A server's keys: `inference`, `management`, and `API` for replacing those two."""

from __future__ import annotations

import datetime
import hmac
import json
import logging
import math
import secrets
import stat
import time
from pathlib import Path
from typing import NamedTuple

from tensorferry.errors import Error, Unauthorized
from tensorferry.protocol import calls
from tensorferry.protocol.keys import VARIABLE, key_in

INFERENCE = "inference"
MANAGEMENT = "management"
API = "API"

_KEY_BYTES = 32
_log = logging.getLogger(__name__)


class _Key(NamedTuple):
    secret: bytes
    expiry: float = math.inf  # by time.time


def key_of(authorization: str) -> bytes:
    """The key in an Authorization header."""
    scheme, _, key = authorization.partition(" ")
    return key.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def read_key(path: Path) -> str:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe can be read only once, and may block
            raise Error(
                f"the key file {path} is not a regular file; save the key in one, or set {VARIABLE}"
            )
        return key_in(path.read_bytes())
    except OSError as error:
        raise Error(f"the key file {path} cannot be read ({error.strerror})") from None
    except Unauthorized as error:
        raise Error(f"the key file {path} {error}") from None


class Keys:
    """Writes the keys to `path`. With no `path`, keys are off.

    `given` is the operator's inference key, or its file. The other keys last `lifetime` seconds.
    """

    def __init__(self, path: Path | None, lifetime: float, given: str | Path | None) -> None:
        self._path = path
        self._lifetime = lifetime
        self._given = given
        self._problem = ""
        self._keys = {kind: self._new_key() for kind in (MANAGEMENT, INFERENCE)}
        self._keys[API] = _Key(self._new_key().secret)
        if given is not None:
            key = given if isinstance(given, str) else read_key(given)
            self._keys[INFERENCE] = _Key(key.encode())
        self._write()

    def allows(self, kind: str, key: bytes) -> bool:
        if self._path is None:
            return True
        secret, expiry = self._keys[kind]
        return hmac.compare_digest(key, secret) and time.time() < expiry

    def check(self, kind: str, key: bytes) -> None:
        if not self.allows(kind, key):
            self.refresh()  # the caller may have seen a new key file first
            if not self.allows(kind, key):
                raise calls.no_key()

    def replace(self, kind: str) -> None:
        if self._path is None:
            raise calls.not_found("this server's keys are off")
        if kind not in (INFERENCE, MANAGEMENT):
            raise calls.bad_request("expected type=inference or type=management")
        if kind == INFERENCE and self._given is not None:
            raise calls.bad_request(
                "the inference key was given to this server, and replicas may share it; to "
                "replace it, change the file that --key-file names"
            )
        old = self._keys[kind]
        self._keys[kind] = self._new_key()
        try:
            self._write()
        except OSError as error:  # no one could learn the new key
            self._keys[kind] = old
            raise Error(f"the old key stays, as no new one can be saved: {error}") from None

    def refresh(self) -> None:
        """Follow the operator's key file. While it is missing or half written, keep the old key."""
        if not isinstance(self._given, Path):
            return
        try:
            key = _Key(read_key(self._given).encode())
        except Error as error:
            if self._problem != str(error):
                _log.warning("%s, so the old key stays", error)
            self._problem = str(error)
            return
        self._problem = ""
        if key != self._keys[INFERENCE]:
            self._keys[INFERENCE] = key
            _log.info("the inference key has changed")
            try:
                self._write()
            except OSError as error:  # as on a full disk; the new key holds all the same
                _log.warning("%s still has the old key: %s", self._path, error.strerror)

    def _new_key(self) -> _Key:
        return _Key(secrets.token_urlsafe(_KEY_BYTES).encode(), time.time() + self._lifetime)

    def _write(self) -> None:
        if self._path is None:
            return
        document = {kind: {"key": key.secret.decode()} for kind, key in self._keys.items()}
        for kind, key in self._keys.items():
            if math.isfinite(key.expiry):
                expiry = datetime.datetime.fromtimestamp(key.expiry, datetime.timezone.utc)
                document[kind]["expiration time"] = expiry.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        draft = self._path.with_suffix(".draft")
        draft.touch(mode=0o600)
        draft.write_text(json.dumps(document, indent=2))
        draft.replace(self._path)
