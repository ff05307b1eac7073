"""What the protocols ask of the engine behind them."""

from collections.abc import AsyncGenerator, Collection
from typing import Protocol

from tensorferry.front.transfers import Transfers
from tensorferry.protocol.calls import Call, Response


class Engine(Protocol):
    name: str
    max_request: int  # in bytes
    transfers: Transfers
    takes_sequences: bool  # it holds sessions, and a caller's next call reaches the same front

    def run(self, call: Call) -> AsyncGenerator[Response, None]:
        """The call's responses, or a `Failure`. Closing the generator cancels the call."""

    def sole_model(self) -> str:
        """The model for a call that names none. Empty if the server started with several."""

    def model_names(self) -> Collection[str]: ...

    def versions_of(self, name: str) -> Collection[str]:
        """Raises `Failure` for an unknown model."""

    def is_ready(self, name: str = "", version: str = "") -> bool:
        """Whether the model, or else the server, should be sent calls. Raises as `versions_of`."""
