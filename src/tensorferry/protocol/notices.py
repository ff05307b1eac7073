"""What a handler says in place of a value.

Only a request with the call option `accept` gets a notice. docs/protocol.md has the exchange.
"""

import functools

from tensorferry.wire.header import write_header

LARGE_REPLY_BYTES = 2**20 + 2**12  # past this, a reply does not travel whole
USUAL_LIMIT_BYTES = 2**28  # for a request or a reply, unless a server is set to allow more

SHARED = "shared"  # the reply is in the caller's segment
CHUNKS = "chunks"  # the reply follows at once, and goes on in the rest of this stream
HELD = "held"  # the reply waits in this worker, under a ticket
NOT_HERE = "not_here"  # this worker holds nothing under that ticket
UNREAD = "unread"  # the request's segment is out of this worker's reach, so nothing ran
END = "end"  # a stream of values is complete
LATE = "late"  # the caller seems to have given up, so the work was dropped


@functools.lru_cache(maxsize=64)
def notice(kind: str, **details: object) -> bytes:
    return write_header({}, {"notice": {"kind": kind, **details}})
