"""Threads and tasks that send the soak's requests, and count what becomes of them."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import http.client
import itertools
import select
import threading
import time
from collections.abc import Iterator
from typing import Any

import tensorferry
from benchmarks.soak.fleet import Fleet
from benchmarks.soak.traffic import CLIENTS, HTTP, STREAM_VALUES, Request

FAILURES = "wrong", "hung", "lost"

_TIMEOUT_S = 60
_CANCEL_S = 0.002
_SHOWN_FAILURES = 20
_HTTP_ERRORS = {400: tensorferry.InvalidInput, 503: tensorferry.Unavailable}


class Callers:
    def __init__(self, fleet: Fleet, calls: int) -> None:
        self._fleet = fleet
        self._numbers = iter(range(calls))
        self._lock = threading.Lock()
        self.made = 0
        self.outcomes: collections.Counter[str] = collections.Counter()
        self.ways: collections.Counter[str] = collections.Counter()
        self._clients = {way: self._client(tensorferry.Client, way) for way in CLIENTS}

    def run_thread(self) -> None:
        address = self._fleet.http_address.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(address, timeout=_TIMEOUT_S)) as web:
            for request in self._requests():
                with self._judged(request) as values:
                    if request.way == HTTP:
                        values.append(_post(web, self._fleet.key, request))
                    else:
                        _call(self._clients[request.way], request, values)

    async def run_tasks(self, count: int) -> None:
        clients = {way: self._client(tensorferry.AsyncClient, way) for way in CLIENTS}

        async def task() -> None:
            for request in self._requests():
                if request.way == HTTP:  # http.client would block the loop
                    request = request._replace(way="direct, TCP")
                with self._judged(request) as values:
                    await _call_async(clients[request.way], request, values)

        await asyncio.gather(*(task() for _ in range(count)))
        await asyncio.gather(*(client.close() for client in clients.values()))

    def stop(self) -> None:
        """Leave the callers nothing more to do."""
        collections.deque(self._numbers, maxlen=0)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _client(self, kind: Any, way: str) -> Any:
        fleet = self._fleet
        return kind(fleet.addresses, token=fleet.key, timeout=_TIMEOUT_S, **CLIENTS[way])

    def _requests(self) -> Iterator[Request]:
        return map(Request.numbered, self._numbers)

    @contextlib.contextmanager
    def _judged(self, request: Request) -> Iterator[list[Any]]:
        """Gives the list for the call's values."""
        started = time.monotonic()
        values: list[Any] = []
        error = None
        try:
            yield values
        except tensorferry.Error as raised:
            error = raised.with_traceback(None)  # a cycle would keep the values' memory
        outcome = request.judge(values, error)
        # A stream is not tried again after its first value.
        is_retried = CLIENTS.get(request.way, {}).get("retries") and not values
        if outcome == "lost" and not is_retried and self._fleet.has_killed_since(started):
            outcome = "killed"
        with self._lock:
            self.made += 1
            self.outcomes[outcome] += 1
            self.ways[request.way] += 1
            if outcome in FAILURES and self.outcomes[outcome] <= _SHOWN_FAILURES:
                print(f"{outcome}: {request[:4]} gave {len(values)} values and {error!r}")


def _call(client: tensorferry.Client, request: Request, values: list[Any]) -> None:
    if not request.is_stream:
        timeout = _CANCEL_S if request.kind == "cancel" else _TIMEOUT_S
        values.append(client.predict(request.model, request.value, timeout=timeout))
        return
    with contextlib.closing(client.stream(request.model, request.value)) as stream:
        for value in itertools.islice(stream, STREAM_VALUES if request.kind == "abandon" else None):
            values.append(value)


async def _call_async(client: tensorferry.AsyncClient, request: Request, values: list[Any]) -> None:
    if not request.is_stream:
        call = client.predict(request.model, request.value)
        try:
            seconds = _CANCEL_S if request.kind == "cancel" else None
            values.append(await asyncio.wait_for(call, seconds))
        except asyncio.TimeoutError as error:
            raise tensorferry.Timeout(str(error)) from None
        return
    async with contextlib.aclosing(client.stream(request.model, request.value)) as stream:
        async for value in stream:
            values.append(value)
            if request.kind == "abandon" and len(values) == STREAM_VALUES:
                return


def _post(web: http.client.HTTPConnection, key: str, request: Request) -> Any:
    """Raises what our client would."""
    if web.sock and select.select([web.sock], [], [], 0)[0]:  # the server has closed it while idle
        web.close()
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/octet-stream"}
    body = tensorferry.encode(request.value)
    try:
        web.request("POST", f"/predictions/{request.model}", body, headers)
        if request.kind == "cancel":
            raise TimeoutError("the caller hung up")
        response = web.getresponse()
        reply = response.read()
    except (OSError, http.client.HTTPException) as error:
        web.close()
        kind = tensorferry.Timeout if isinstance(error, TimeoutError) else tensorferry.Unavailable
        raise kind(repr(error)) from None
    if response.status == 200:
        return tensorferry.decode(reply)
    text = reply.decode(errors="replace")
    if "Worker died." in text:
        raise tensorferry.Unavailable(text)
    raise _HTTP_ERRORS.get(response.status, tensorferry.InferenceError)(text)
