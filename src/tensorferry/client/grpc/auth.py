"""Where a client's token comes from. Error messages must never contain a token."""

from __future__ import annotations

import errno
import functools
import inspect
import ipaddress
import json
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Union

from tensorferry.errors import Unauthorized

Metadata = tuple[tuple[str, str], ...]
Token = Union[str, Callable[..., Union[str, Awaitable[str]]]]

_DEFAULT_KEY_FILE = "key_file.json"


class Auth:
    """For one address: a token, a function that gives one, or the key in the server's key file."""

    def __init__(
        self, address: str, token: Token | None, key_file: str | os.PathLike[str] | None
    ) -> None:
        if token is not None and key_file is not None:
            raise ValueError("give token or key_file, not both")
        self._places: list[Path] = []
        self._path: Path | None = None
        self._problem: str | None = None
        self.lacks_descriptors = False  # and so could not read the key file
        self._source = None
        self._metadata: Metadata = ()
        if callable(token):
            self._source = functools.partial(token, address) if takes_address(token) else token
        elif token is not None:
            self._metadata = _bearer(token)
        elif key_file is not None:
            self._places = [Path(key_file).expanduser().absolute()]
        elif is_loopback(address):
            # A key file found by default belongs to a local server, so never send it elsewhere.
            port = address.rpartition(":")[2]
            self._places = [published_key_file(port), Path(_DEFAULT_KEY_FILE).absolute()]
        self.refresh()

    @property
    def reads_file(self) -> bool:
        return bool(self._places)

    async def metadata(self) -> Metadata:
        if self._source is None:
            return self._metadata
        token = self._source()
        return _bearer(await token if inspect.isawaitable(token) else token)

    def refresh(self) -> None:
        """Read the key file again, as a server rewrites it at each start and rotation."""
        if not self._places:
            return
        readable = (place for place in self._places if os.access(place, os.R_OK))
        self._path = next(readable, self._places[-1])
        self.lacks_descriptors = False
        try:
            self._metadata = _bearer(json.loads(self._path.read_bytes())["inference"]["key"])
            self._problem = None
        except OSError as error:
            self._problem = f"cannot be read ({error.strerror})"
            self.lacks_descriptors = error.errno in (errno.EMFILE, errno.ENFILE)
        except (ValueError, LookupError, TypeError, Unauthorized):
            self._problem = 'is not the JSON that TorchServe writes, with an "inference" key'

    def advice(self) -> str:
        where = "the key_file.json in the folder where the server was started"
        if self._problem:
            return f"{self._path} {self._problem}; pass key_file= {where}, or token="
        if self._path:
            return f"the key in {self._path} has expired or is another server's; use {where}"
        if self._metadata or self._source:
            return f"the token is wrong or has expired; use the inference key from {where}"
        return f"no token was sent; pass token= the inference key from {where}, or key_file="


def takes_address(token: Token | None) -> bool:
    """Whether it is a function that needs to be told which server the token is for."""
    if not callable(token):
        return False
    try:
        inspect.signature(token).bind()
    except (TypeError, ValueError):
        return True
    return False


def published_key_file(port: int | str) -> Path:
    """Where `serve` links the key file of this user's server on a port."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "tensorferry", "keys", f"{port}.json")


def without_port(address: str) -> str:
    return re.sub(r":\d+$", "", address).strip("[]")


def is_loopback(address: str) -> bool:
    host = without_port(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _bearer(token: object) -> Metadata:
    # gRPC would quote an illegal value in its own error.
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token.strip()):
        raise Unauthorized("expected the token to be a str of printable ASCII without spaces")
    return (("authorization", f"Bearer {token.strip()}"),)
