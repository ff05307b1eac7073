"""Where a client's token comes from. Error messages must never contain a token."""

from __future__ import annotations

import errno
import functools
import inspect
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Union

from tensorferry.client.runtimes import Runtime
from tensorferry.errors import Unauthorized
from tensorferry.protocol import keys

Metadata = tuple[tuple[str, str], ...]
Token = Union[str, Callable[..., Union[str, Awaitable[str]]]]

_KEY_WRITE_S = 0.05  # TorchServe revokes the old key before it writes the new one


class Auth:
    """For one address: a token, a function that gives one, or the key in the server's key file.

    With neither a token nor a key file, it uses the file that `find` returns, or else the key in
    the environment.
    """

    def __init__(
        self,
        address: str,
        token: Token | None,
        key_file: str | os.PathLike[str] | None,
        find: Callable[[], Path | None] | None = None,
    ) -> None:
        if token is not None and key_file is not None:
            raise ValueError("give token or key_file, not both")
        self._find: Callable[[], Path | None] | None = None
        self._path: Path | None = None
        self._problem: str | None = None
        self.lacks_descriptors = False  # and so could not read the key file
        self._source = None
        self._in_environment: str | None = None
        self._metadata: Metadata = ()
        if callable(token):
            self._source = functools.partial(token, address) if _takes_address(token) else token
        elif token is not None:
            self._metadata = _bearer(token)
        elif key_file is not None:
            self._path = Path(key_file).expanduser().absolute()
        else:
            self._find = find
            self._in_environment = _key_in_environment()
        self.refresh()

    @property
    def reads_file(self) -> bool:
        return bool(self._path or self._find)

    async def metadata(self) -> Metadata:
        if self._source is None:
            if self._find and self._path and self._metadata and not os.access(self._path, os.F_OK):
                self.refresh()  # that server has gone, and anyone may have taken its port
            return self._metadata
        token = self._source()
        return _bearer(await token if inspect.isawaitable(token) else token)

    def refresh(self) -> None:
        """Read the key file again, as a server rewrites it at each start and rotation."""
        self.lacks_descriptors = False
        try:
            if self._find:
                Path(os.devnull).read_bytes()  # with no descriptor left, it would find nothing
                if (found := self._find()) != self._path:
                    self._metadata = ()
                self._path = found
                self._problem = None
            if self._path:
                self._metadata = _bearer(keys.key_in(self._path.read_bytes()))
                self._problem = None
        except OSError as error:
            self._problem = f"cannot be read ({error.strerror})"
            self.lacks_descriptors = error.errno in (errno.EMFILE, errno.ENFILE)
        except Unauthorized as error:
            self._problem = str(error)
        if self._in_environment and not self._path:
            self._metadata = _bearer(self._in_environment)

    async def has_new_key(self, refused: Metadata, runtime: Runtime) -> bool:
        self.refresh()
        if self.reads_file and await self.metadata() == refused:
            await runtime.sleep(_KEY_WRITE_S)
            self.refresh()
        return await self.metadata() != refused

    def advice(self) -> str:
        where = "the key_file.json that `serve` printed, or that is in TorchServe's folder"
        if self._in_environment and not self._path:
            return f"the key in {keys.VARIABLE} is not this server's"
        if self._path and self._problem:
            return f"{self._path} {self._problem}; pass key_file= {where}, or token="
        if self._path:
            return f"the key in {self._path} has expired or is another server's; use {where}"
        if self._find:
            return (
                "found no key that is known to be for this address; "
                f"pass key_file= {where}, or token="
            )
        if self._metadata or self._source:
            return f"the token is wrong or has expired; use the inference key from {where}"
        return f"no token was sent; pass token= the inference key from {where}, or key_file="


def _takes_address(token: Token | None) -> bool:
    """Whether it is a function that needs to be told which server the token is for."""
    if not callable(token):
        return False
    try:
        inspect.signature(token).bind()
    except (TypeError, ValueError):
        return True
    return False


def _key_in_environment() -> str | None:
    if not (key := os.environ.get(keys.VARIABLE)):
        return None
    try:
        return keys.checked_key(key)
    except Unauthorized:
        raise Unauthorized(
            f"expected {keys.VARIABLE} to be printable ASCII without spaces"
        ) from None


def _bearer(token: object) -> Metadata:
    # It is checked here, as gRPC would quote an illegal value in its own error.
    return (("authorization", f"Bearer {keys.checked_key(token)}"),)
