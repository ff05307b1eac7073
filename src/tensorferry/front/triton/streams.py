"""ModelStreamInfer: many requests on one stream, each with one reply or a generator's values."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Union

from tensorferry.front.engine import Engine
from tensorferry.front.transfers import Transfer
from tensorferry.front.triton import inference
from tensorferry.front.triton.sequences import Caller
from tensorferry.interop.triton import messages
from tensorferry.interop.triton.messages import Head
from tensorferry.protocol import calls, triton
from tensorferry.protocol.calls import Call, Failure
from tensorferry.protocol.ids import Origin
from tensorferry.protocol.sessions import Turn

_MAX_RUNNING = 64  # requests of one stream. It is read no further until one of them ends
_MAX_OPEN = 2**12  # sequences that end with their stream. Older ones are left to time out

_Item = Union[bytes, Exception, None]  # a reply, or what ends the stream


class Stream:
    """Requests run side by side, and get their first replies in the order in which they came.

    A request's failure is one of the replies, unless `ends_on_error`.
    """

    _unread: Transfer

    def __init__(
        self, engine: Engine, origin: Origin, deadline: float, *, ends_on_error: bool
    ) -> None:
        self._engine = engine
        self._origin = origin
        self._deadline = deadline
        self._ends_on_error = ends_on_error
        self._caller = Caller(secrets.token_hex(16))
        self._items: asyncio.Queue[_Item] = asyncio.Queue(1)
        self._running: dict[asyncio.Task[None], int] = {}  # with their requests' sizes
        # Sequences, by model and session.
        self._latest: dict[tuple[str, str], asyncio.Task[None]] = {}  # the last of their requests
        self._open: dict[tuple[str, str], Turn] = {}
        self._last_begun = asyncio.Event()  # set once the latest request has had a reply
        self._last_begun.set()
        self._is_closed = False

    async def replies(self, requests: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
        """A `Failure` from `requests` is raised after the replies to those that came before.

        If the replies go unread for too long, the task that takes them is cancelled.
        """
        taking = asyncio.current_task()
        assert taking
        self._unread = Transfer(taking.cancel, is_upload=False)
        self._engine.transfers.add(self._unread)
        reading = asyncio.ensure_future(self._read(requests))
        try:
            while (item := await self._items.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
                self._unread.held -= len(item)
                self._unread.moved_at = time.monotonic()
        finally:
            self._is_closed = True
            self._engine.transfers.discard(self._unread)
            for task in (reading, *self._running):
                task.cancel()
            await self._end_sequences()

    async def _read(self, requests: AsyncIterator[bytes]) -> None:
        ending = None
        try:
            async for request in requests:
                self._start(request)
                del request
                while self._is_full():
                    await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        except Exception as error:
            ending = error
        if self._running:
            await asyncio.wait(self._running)
        await self._items.put(ending)

    def _is_full(self) -> bool:
        held = sum(self._running.values())
        return len(self._running) >= _MAX_RUNNING or held > self._engine.max_request

    def _start(self, request: bytes) -> None:
        replies = _Replies(self._items, self._unread, self._last_begun)
        self._last_begun = replies.begun
        task = asyncio.ensure_future(self._answer(request, replies))
        self._running[task] = len(request)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        if task.cancelled() and not self._is_closed:  # the engine has dropped its replies
            self._unread.drop()

    async def _answer(self, request: bytes, replies: _Replies) -> None:
        head = Head()
        try:
            head = inference.read_head(self._engine, request)
            about = self._origin, self._deadline, self._caller
            call = inference.call_for(self._engine, triton.STREAM_INFER, request, head, *about)
            if call.session:
                await self._run_in_turn(call, call.session, head, replies)
            else:
                await self._run(call, head, replies)
        except Exception as error:
            if self._ends_on_error or not isinstance(error, Failure):
                await replies.put(error)
            else:
                empty = messages.empty_response(head)
                text = error.text or "Prediction failed"
                await replies.put(messages.stream_response(empty, is_final=True, error=text))
        await replies.end()

    async def _run(self, call: Call, head: Head, replies: _Replies) -> None:
        last = None  # the only reply of a model that does not yield
        responses = inference.responses_to(self._engine, call)
        try:
            async for response in responses:
                if triton.YIELDED_HEADER in response.headers:
                    await replies.put(messages.stream_response(response.body, is_final=False))
                else:
                    last = messages.stream_response(response.body, is_final=True)
        finally:
            await responses.aclose()
        if last is None and head.parameters.get(messages.WANTS_FINAL):
            last = messages.stream_response(messages.empty_response(head), is_final=True)
        if last is not None:
            await replies.put(last)

    async def _run_in_turn(self, call: Call, turn: Turn, head: Head, replies: _Replies) -> None:
        """A sequence's requests run one by one."""
        key = call.model, turn.id
        task = asyncio.current_task()
        assert task
        earlier = self._latest.get(key)
        self._latest[key] = task
        try:
            if earlier:
                await asyncio.wait([earlier])
            if turn.starts:
                self._open[key] = turn
            if len(self._open) > _MAX_OPEN:
                del self._open[next(iter(self._open))]
            await self._run(call, head, replies)
            if turn.ends:
                self._open.pop(key, None)
        finally:
            if self._latest[key] is task:
                del self._latest[key]

    async def _end_sequences(self) -> None:
        """No later call could reach their state."""
        for (model, _), turn in list(self._open.items()):
            ending = turn._replace(starts=False, ends=True, runs=False)
            call = Call(model, "", calls.TRITON, origin=self._origin, session=ending)
            with contextlib.suppress(Failure):
                async for _response in self._engine.run(call):
                    pass


class _Replies:
    """One request's. They wait until the request before it has had one."""

    def __init__(
        self, items: asyncio.Queue[_Item], unread: Transfer, earlier: asyncio.Event
    ) -> None:
        self._items = items
        self._unread = unread
        self._earlier = earlier
        self.begun = asyncio.Event()

    async def put(self, item: _Item) -> None:
        if isinstance(item, bytes):
            if not self._unread.held:
                self._unread.moved_at = time.monotonic()
            self._unread.held += len(item)
        await self._earlier.wait()
        await self._items.put(item)
        self.begun.set()

    async def end(self) -> None:
        await self._earlier.wait()
        self.begun.set()
