"""The blocking client."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator, Iterable
from typing import Any, TypeVar

from tensorferry.client.core import Core
from tensorferry.client.runtimes import run_now
from tensorferry.client.sessions import SessionCore
from tensorferry.protocol.arguments import UNSET, Device, Fields
from tensorferry.wire.signature import Signature

Self = TypeVar("Self", bound="Client")


class Client(Core):
    """Calls the models of a server, on any engine. Many threads can share one client.

    It imports no protobuf, so it cannot conflict with your own generated code. With
    `arrays="numpy"` it imports no torch either.

    A `token` function is called for each new direct connection, and for each gRPC call. After a
    timeout, later calls use a new connection, as a firewall may have dropped the old one.

    The results that you hold can occupy 64 segments of shared memory, each with a file descriptor.
    Further results are copied to ordinary memory.
    """

    def predict(
        self,
        model: str,
        value: Any = UNSET,
        *,
        version: str | None = None,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        timing: dict[str, Any] | None = None,
        fields: Fields | None = None,
        raw: bool = False,
        request_id: str | None = None,
    ) -> Any:
        """The model's answer to `value`.

        `outputs` selects parts of the result by name, and returns them as a dict. The result's
        tensors are moved to `device`. A dict passed as `timing` is filled with the seconds spent
        in each stage. For a handler with its own input format, pass `fields` in place of `value`.
        For one with its own reply format, `raw=True` returns the reply's bytes undecoded.

        If the model streams its values, the answer is a list of them.

        `request_id` names the call in errors, in `timing` and on the server, or else one is made.
        """
        call = self._call(model, version, timeout, outputs, timing, request_id)
        return run_now(self._predict(call, value, device, fields, raw))

    def stream(
        self,
        model: str,
        value: Any,
        *,
        version: str | None = None,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        request_id: str | None = None,
    ) -> Generator[Any, None, None]:
        """Each value that the model's `forward` yields, as it arrives. `timeout` is per value."""
        call = self._call(model, version, timeout, outputs, request_id=request_id)
        return _blocking(self._stream(call, value, device))

    def map(
        self,
        model: str,
        values: Iterable[Any],
        *,
        version: str | None = None,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        in_flight: int = 8,
        return_errors: bool = False,
        progress: bool = False,
        request_id: str | None = None,
    ) -> Generator[Any, None, None]:
        """The answer to each of `values`, in order, reading at most `in_flight` ahead.

        Each item is copied as it is read, so `values` may reuse its buffer. Leaving the loop
        cancels the calls in flight.

        An item's error is raised when its result is due. With `return_errors` it is yielded.
        With `request_id="job"`, the items' ids are "job-0", "job-1" and so on.
        """
        if not isinstance(values, Iterable) and hasattr(values, "__aiter__"):
            raise TypeError("an async iterable needs AsyncClient.map")
        new_call = self._calls(model, version, timeout, outputs, request_id)
        return _blocking(self._map(new_call, values, device, in_flight, return_errors, progress))

    def session(self, model: str, *, version: str | None = None) -> Session:
        """Calls that have the model's state to themselves. Use it in a `with` block."""
        return Session(self, model, version)

    def signature(
        self, model: str, *, version: str | None = None, timeout: float | None = UNSET
    ) -> Signature:
        """The names, dtypes and shapes that the model takes and gives."""
        return run_now(self._signature(self._call(model, version, timeout)))

    def wait_ready(
        self,
        model: str,
        timeout: float | None = 120,
        *,
        version: str | None = None,
        fields: Fields | None = None,
    ) -> None:
        """Block until the model's handler answers. The server's Ping can succeed before that.

        Waits for a server that is starting, but raises at once for an unknown model or a bad key.
        With `fields`, it waits until the handler has answered a request of those fields.
        """
        run_now(self._wait_ready(self._call(model, version, timeout), fields))

    def close(self) -> None:
        """Close the connections. Calls in flight raise `Unavailable`."""
        run_now(self._close())

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Session(SessionCore):
    """One caller's own state in a model. A call that raises leaves the state as it was."""

    def predict(
        self,
        value: Any,
        *,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        timing: dict[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Any:
        """As `Client.predict`. Raises `SessionLost` if the state is gone."""
        return run_now(self._predict(value, outputs, device, timeout, timing, request_id))

    def stream(
        self,
        value: Any,
        *,
        outputs: Iterable[str] | None = None,
        device: Device = None,
        timeout: float | None = UNSET,
        request_id: str | None = None,
    ) -> Generator[Any, None, None]:
        """As `Client.stream`. It changes the state only if it is read to its end."""
        return _blocking(self._values(value, outputs, device, timeout, request_id))

    def close(self) -> None:
        """Free the state. Further calls raise `SessionLost`."""
        run_now(self._close())

    def __enter__(self) -> Session:
        run_now(self._enter())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _blocking(values: AsyncGenerator[Any, None]) -> Generator[Any, None, None]:
    try:
        while True:
            yield run_now(values.asend(None))
    except StopAsyncIteration:
        return
    finally:
        run_now(values.aclose())
