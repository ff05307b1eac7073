"""Triton's sequences, as sessions.

Callers choose the ids, and often choose the same. So an id holds only within one gRPC stream, or
else for one calling host, whose callers may not use it at the same time.
"""

from __future__ import annotations

import asyncio
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorferry.errors import Error
from tensorferry.front.engine import Engine
from tensorferry.front.triton.about import unsupported
from tensorferry.interop.bounds import shown
from tensorferry.interop.json_text import parse_json
from tensorferry.protocol import calls, sessions
from tensorferry.protocol.calls import Call, Failure
from tensorferry.protocol.sessions import Turn
from tensorferry.protocol.triton import SEQUENCE_HEADER, SIZE_HEADER

_KEY = b'"sequence_id"'
_MAX_JSON_BYTES = 2**23  # that the front searches. A worker refuses a sequence that it misses
_ON_THREAD_BYTES = 2**16
_EITHER_HEADER = 32 + zlib.MAX_WBITS  # gzip or deflate


class Caller(NamedTuple):
    scope: str  # within which it chooses its ids
    connection: str = ""  # empty if nobody else can be in that scope


def caller_at(address: Sequence[Any], headers: Mapping[str, str]) -> Caller:
    """`address` starts with the peer's host. Behind a proxy, callers differ only by the header."""
    return Caller(repr((*address[:1], headers.get("x-forwarded-for"))), repr(address))


def in_sequence(engine: Engine, call: Call, parameters: Mapping[str, Any], caller: Caller) -> Call:
    """The call as a part of the sequence that its parameters name, if they do. Raises `Failure`."""
    if not (sequence_id := parameters.get("sequence_id")):
        return call
    if not engine.takes_sequences:
        raise unsupported(
            "Triton's sequences are not supported through Ray's proxy; call tensorferry's own port"
        )
    starts = parameters.get("sequence_start", False)
    ends = parameters.get("sequence_end", False)
    if type(sequence_id) not in (int, str) or {type(starts), type(ends)} != {bool}:
        raise calls.bad_request(
            "expected sequence_id to be an integer or a string, and sequence_start and "
            "sequence_end to be true or false"
        )
    name = hashlib.sha256(repr((caller.scope, sequence_id)).encode()).hexdigest()
    turn = Turn(name, is_chosen=True, starts=starts, ends=ends, connection=caller.connection)
    headers = {**call.headers, SEQUENCE_HEADER: shown(sequence_id)}
    return call._replace(session=turn, headers=headers)


def explained(failure: Failure, call: Call) -> Failure:
    """A session's failure in a sequence's words, and with Triton's status."""
    sequence = call.headers.get(SEQUENCE_HEADER)
    if sequence and failure.text.startswith(sessions.LOST):
        text = (
            f"sequence {sequence} is not open. Its first request needs sequence_start, and the "
            f"rest must come on the same stream, or else from the same host. {failure.text}"
        )
    elif sequence and failure.text == sessions.TAKEN:
        text = (
            f"sequence {sequence} has been started twice from this host, with no sequence_end "
            "between, so it may be another caller's; use another sequence_id, or a gRPC stream"
        )
    else:
        return failure
    return calls.bad_request(text).of_call(failure.request_id or "")


async def parameters_in(call: Call) -> Mapping[str, Any]:
    """Those of an HTTP request that names a sequence. What is wrong is for the worker to report."""
    size = call.headers.get(SIZE_HEADER.lower(), "")[:18]
    limit = min(int(size), _MAX_JSON_BYTES) if size.isdecimal() else _MAX_JSON_BYTES
    is_compressed = call.headers.get("content-encoding", "identity") != "identity"
    first = call.body[0] if call.body else b""
    if not is_compressed and limit <= min(len(first), _ON_THREAD_BYTES):  # the usual binary request
        return _parameters_in([first], limit, False) if _KEY in first[:limit] else {}
    if is_compressed or min(limit, sum(map(len, call.body))) > _ON_THREAD_BYTES:
        return await asyncio.to_thread(_parameters_in, call.body, limit, is_compressed)
    return _parameters_in(call.body, limit, is_compressed)


def _parameters_in(body: Sequence[bytes], limit: int, is_compressed: bool) -> Mapping[str, Any]:
    try:
        head = _start_of(body, limit, is_compressed)
        document = parse_json(head) if _KEY in head else None
    except (Error, zlib.error):
        return {}
    parameters = document.get("parameters") if isinstance(document, dict) else None
    return parameters if isinstance(parameters, dict) else {}


def _start_of(body: Sequence[bytes], size: int, is_compressed: bool) -> bytes:
    inflating = zlib.decompressobj(_EITHER_HEADER) if is_compressed else None
    parts = []
    for part in body:
        if not size or (inflating and inflating.eof):  # zlib would copy the rest at each step
            break
        parts.append(inflating.decompress(part, size) if inflating else part[:size])
        size -= len(parts[-1])
    return b"".join(parts)
