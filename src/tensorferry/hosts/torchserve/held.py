"""Large replies that their callers did not expect, kept until those come back for them."""

from __future__ import annotations

import secrets
import threading

from tensorferry.wire.encoder import Message

_KEEP_S = 10.0


class HeldReplies:
    """Holds `capacity` bytes at most. A caller whose reply has gone asks the model again."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._replies: dict[str, tuple[Message, threading.Timer]] = {}  # oldest first

    def hold(self, reply: Message, ticket: str | None) -> str:
        for oldest in list(self._replies):
            held = sum(message.size for message, _ in list(self._replies.values()))
            if held + reply.size > self._capacity:
                self.take(oldest)
        if ticket is None:
            ticket = secrets.token_hex(16)
            reply.detach()
        expiry = threading.Timer(_KEEP_S, self.take, [ticket])
        expiry.daemon = True
        self._replies[ticket] = reply, expiry
        expiry.start()
        return ticket

    def take(self, ticket: str) -> Message | None:
        reply, expiry = self._replies.pop(ticket, (None, None))
        if expiry:
            expiry.cancel()
        return reply
