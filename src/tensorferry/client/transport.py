"""The one interface between the client and the ways to reach a server."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from typing import Any, Protocol

from tensorferry.client.call import Call
from tensorferry.errors import DecodeError, InferenceError, InvalidInput
from tensorferry.wire.encoder import Message

FROM_OTHER_HANDLERS = (DecodeError, InferenceError, InvalidInput)
"""The errors that a call can raise when the handler is running but is not a TensorHandler."""


class Transport(Protocol):
    """Makes one try of a call, on one server.

    It raises a public error, or one of the failures that retries.py has a rule for.
    """

    async def send(self, call: Call, request: Message) -> Any:
        """The handler's answer to the request, which goes with `call.options`."""

    def stream(self, call: Call, request: Message) -> AsyncGenerator[Any, None]:
        """Each value that the handler yields. The call's timeout starts anew with each."""

    async def send_fields(self, call: Call, fields: Mapping[str, bytes]) -> memoryview:
        """The undecoded reply to named inputs, which any handler can take."""
