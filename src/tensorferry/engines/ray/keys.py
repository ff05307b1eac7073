"""A cluster's key, of which it gets only the digest, so that the key is stored nowhere in it."""

from __future__ import annotations

import hashlib
import hmac
import math

from tensorferry.front.keys import Keys


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class DigestKeys(Keys):
    digest: bytes | None = None  # with none, keys are off

    def __init__(self) -> None:
        super().__init__(None, math.inf, None)

    def allows(self, kind: str, key: bytes) -> bool:
        return self.digest is None or hmac.compare_digest(digest_of(key), self.digest)
