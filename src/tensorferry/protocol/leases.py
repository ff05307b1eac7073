"""Leases: a worker's permission, given through TorchServe, to call it directly for a moment.

A token is an id and a key. The id holds the expiry time, and the key is the id's HMAC under a
secret shared by the workers of one model version. So any of them can check a token statelessly.
"""

from __future__ import annotations

import hmac
import json
import re
import secrets
import struct
from typing import NamedTuple, Union

from tensorferry.errors import DecodeError, quoted

SWITCH = "TENSORFERRY_DIRECT"  # "off" in a server's environment turns the direct path off
PORTS = "TENSORFERRY_DIRECT_PORTS"

SECONDS = 1.0
GREETING = struct.Struct("<4s16s16s16s")  # the magic, a token's id, a nonce, and a proof of its key
PROOF_BYTES = 16

_MAGIC = b"TFg1"
_ID = struct.Struct("<d8s")
_TRAILER = struct.Struct("<I16s")  # the length of the JSON before it, and the request's tag


class Worker(NamedTuple):
    name: str
    port: int | None


class Lease(NamedTuple):
    token: bytes
    seconds: float
    workers: tuple[Worker, ...]
    tls: bool
    max_request: int


class NoLease(NamedTuple):
    why: str
    for_now: bool = False  # the direct path works, and the refusal is temporary


Offer = Union[Lease, NoLease]


def parse_ports(text: str) -> list[int]:
    """Raises ValueError for anything but ports and ranges of them, with commas between."""
    ports: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,5})\s*(?:-\s*(\d{1,5})\s*)?", part, re.ASCII)
        if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) < 2**16:
            raise ValueError(f'expected direct ports such as "7100-7115", got {quoted(text)}')
        ports += range(int(match[1]), int(match[2] or match[1]) + 1)
    return ports


def write_offer(offer: Offer, tag: str) -> bytes:
    """What goes after the reply to a request that asked for a lease."""
    fields = offer._asdict() | ({"token": offer.token.hex()} if isinstance(offer, Lease) else {})
    text = json.dumps(fields, separators=(",", ":")).encode()
    return text + _TRAILER.pack(len(text), tag.encode(errors="replace"))


def split_offer(reply: memoryview, tag: str) -> tuple[memoryview, Offer | None]:
    """The reply itself, and the offer after it, if there is one."""
    end = len(reply) - _TRAILER.size
    if end < 0 or reply[-len(tag) :] != tag.encode():
        return reply, None
    start = max(end - _TRAILER.unpack(reply[end:])[0], 0)
    try:
        fields = json.loads(bytes(reply[start:end]))
        if "why" in fields:
            return reply[:start], NoLease(str(fields["why"]), bool(fields["for_now"]))
        token, seconds = bytes.fromhex(fields["token"]), float(fields["seconds"])
        workers = tuple(Worker(name, port) for name, port in fields["workers"])
        if len(token) != _ID.size + PROOF_BYTES or not all(map(_is_valid, workers)):
            raise ValueError
        return reply[:start], Lease(token, seconds, workers, fields["tls"], +fields["max_request"])
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise DecodeError("the server sent a malformed lease") from None


def _is_valid(worker: Worker) -> bool:
    is_port = worker.port is None or (type(worker.port) is int and 0 < worker.port < 2**16)
    return is_port and re.fullmatch("[0-9a-f]{32}", worker.name) is not None


class Handshake:
    """A client's side. Each end proves that it has the token's key, and neither sends the key."""

    def __init__(self, token: bytes, worker: str) -> None:
        token_id, key, nonce = token[: _ID.size], token[_ID.size :], secrets.token_bytes(16)
        proof = _proof(key, "client", worker, nonce)
        self.greeting = GREETING.pack(_MAGIC, token_id, nonce, proof)
        self.welcome = _proof(key, "welcome", worker, nonce)
        self.expired = _proof(key, "expired", worker, nonce)


class Issuer:
    """A worker's side. `now` is by `time.monotonic`, which a host's processes share."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def new_token(self, now: float) -> bytes:
        token_id = _ID.pack(now + SECONDS, secrets.token_bytes(8))
        return token_id + _mac(self._secret, token_id)

    def expiry_of(self, token: bytes) -> float:
        """Raises `DecodeError` if the token is not from this version's workers."""
        token_id, key = token[: _ID.size], token[_ID.size :]
        if not hmac.compare_digest(key, _mac(self._secret, token_id)):
            raise DecodeError("the lease was not issued by this model version's workers")
        return float(_ID.unpack(token_id)[0])

    def answer(self, greeting: bytes, worker: str, now: float) -> tuple[bytes, bool]:
        """The worker's proof, and whether the lease is live. A bad greeting is a `DecodeError`."""
        magic, token_id, nonce, proof = GREETING.unpack(greeting)
        key = _mac(self._secret, token_id)
        if magic != _MAGIC or not hmac.compare_digest(proof, _proof(key, "client", worker, nonce)):
            raise DecodeError("the greeting has no valid lease for this worker")
        is_live = now < _ID.unpack(token_id)[0]
        return _proof(key, "welcome" if is_live else "expired", worker, nonce), is_live


def _proof(key: bytes, role: str, worker: str, nonce: bytes) -> bytes:
    return _mac(key, f"{role} {worker} ".encode() + nonce)


def _mac(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")[:PROOF_BYTES]
