"""Server-sent events, by which HTTP callers get a stream."""

from __future__ import annotations

MEDIA_TYPE = "text/event-stream"
# A stream's last event is one of these. Its values are in events with no name.
END = "end"
ERROR = "error"


def event(document: bytes, name: str = "") -> bytes:
    """`document` is JSON."""
    lines = [b"event: " + name.encode()] if name else []
    lines += [b"data: " + line for line in document.splitlines()]
    return b"\n".join([*lines, b"\n"])
