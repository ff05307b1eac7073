"""One request's state, and the bytes in which it travels between calls."""

from __future__ import annotations

import hashlib
import marshal
from collections.abc import Sequence
from typing import Any

from tensorferry.errors import SessionLost
from tensorferry.wire.decoder import decode
from tensorferry.wire.encoder import encode

_DIGEST_BYTES = 16


class Session:
    """`state` is as the last call left it, or empty for the first call."""

    # As plain data: first what the request starts from, and then what it leaves.
    declared: Sequence[Any] = ()
    found: Sequence[Any] = ()
    values: Sequence[Any] = ()  # the found state, as the model holds it
    _stamp = b""

    def __init__(self, state: bytes, *, is_carried: bool = False) -> None:
        self.state = state
        self.is_carried = is_carried  # by the client, so it cannot be trusted

    def open(self, stamp: bytes) -> None:
        """`stamp` is the model's. Raises any exception if a client's state is malformed."""
        self._stamp = stamp
        if not self.state:
            return
        if not self.state.startswith(stamp):
            raise SessionLost("the session's state comes from another archive of the model")
        body = self.state[len(stamp) :]
        if not self.is_carried:  # so only a worker can have written it
            self.declared, self.found = marshal.loads(body)
        elif body.startswith(digest(body[_DIGEST_BYTES:])):
            self.declared, self.found = decode(body[_DIGEST_BYTES:])
        else:
            raise ValueError("it is damaged")

    def sealed(self) -> bytes:
        parts: Any = self.declared, self.found
        if not self.is_carried:
            return self._stamp + marshal.dumps(parts)
        body = encode(parts)
        return self._stamp + digest(body) + body


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]
