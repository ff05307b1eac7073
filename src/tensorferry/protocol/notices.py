"""Notices: control messages that a handler sends in place of a value.

Only a request with the call option `accept` gets a notice. docs/protocol.md has the exchange.
"""

import functools

from tensorferry.wire.header import write_header

LARGE_REPLY_BYTES = 2**20 + 2**12  # a larger reply goes in chunks or in shared memory
USUAL_LIMIT_BYTES = 2**28  # for a request or a reply, unless a server is set to allow more

SHARED = "shared"  # the reply is in the caller's segment
CHUNKS = "chunks"  # the reply starts right after this notice, and fills the rest of the stream
HELD = "held"  # the worker keeps the reply until the client fetches it with a ticket
NOT_HERE = "not_here"  # this worker holds nothing under that ticket
UNREAD = "unread"  # the worker cannot open the request's segment, so the model did not run
END = "end"  # a stream of values is complete
LATE = "late"  # the caller seems to have given up, so the work was dropped


@functools.lru_cache(maxsize=64)
def notice(kind: str, **details: object) -> bytes:
    return write_header({}, {"notice": {"kind": kind, **details}})
