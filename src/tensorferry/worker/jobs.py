"""One call, as a worker sees it. Each engine says how its responses get back to the front."""

from __future__ import annotations

import abc
import math
import mmap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Union

from tensorferry.protocol.calls import Failure, Response
from tensorferry.wire.encoder import Message
from tensorferry.wire.pieces import Pieces

if TYPE_CHECKING:
    from tensorferry.worker.exchange import Exchange

Body = Union[Message, Pieces, bytes, memoryview]


class Job(abc.ABC):
    """Its attributes are those of its `Call`."""

    id: str  # the caller may have chosen it, so another job may have the same
    encoding: str
    body: memoryview  # writable, as the request's tensors borrow it
    headers: Mapping[str, str] = {}
    query = ""
    deadline = math.inf
    is_stream = False  # it is answered step by step, perhaps after its batch
    state: Any = None  # its session's, if the front holds that
    queued_at: float | None = None  # by time.monotonic, if the front is on this host

    @abc.abstractmethod
    def has_left(self) -> bool:
        """Whether the caller has gone."""

    @abc.abstractmethod
    def send(self, response: Response | Failure) -> None:
        """A response's body is from `place`. One that is not final may wait for a slow caller."""

    def send_value(self, response: Response) -> None:
        """As `send`, for a response that is not final, but without waiting."""
        self.send(response)

    def is_paused(self) -> bool:
        """Whether the caller has fallen too far behind its stream."""
        return False

    def wait_for_reader(self) -> None:  # noqa: B027
        """Return once it is not paused."""

    def reply(self, body: Any, trailer: bytes) -> None:
        """Send a final response that has no HTTP status or headers of its own."""
        self.send(Response(body, trailer=trailer))

    def place(self, body: Body, *, is_final: bool = True) -> Any:
        """Copy a response's body to where the front can get it."""
        return body.to_bytes() if isinstance(body, Message) else bytes(body)

    def segment_for(self, size: int) -> mmap.mmap | None:
        """The shared segment in which `place` will put a final body of this size, if any."""
        return None

    def flush(self) -> None:  # noqa: B027
        """Send the final responses of this batch now, and not at its end."""

    @abc.abstractmethod
    def count(self, exchange: Exchange) -> None:
        """A TensorHandler calls this before the final response, for the metrics and the log."""
