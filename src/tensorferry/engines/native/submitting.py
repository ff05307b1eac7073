"""Queues a call that came by gRPC or HTTP, and gives its responses as they come."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence

from tensorferry.engines.native.jobs import Body, Job
from tensorferry.engines.native.reporting import reports
from tensorferry.engines.native.sessions import Sessions
from tensorferry.engines.native.versions import Version
from tensorferry.front.transfers import Transfers
from tensorferry.protocol import calls, ids
from tensorferry.protocol.calls import Call, Failure, Response
from tensorferry.protocol.ids import Origin
from tensorferry.protocol.sessions import ID_HEADER
from tensorferry.wire.memory import copy_bytes

_COPY_ON_THREAD_BYTES = 2**22


async def run_call(
    call: Call, admit: Callable[[str, str, int], Version], sessions: Sessions, transfers: Transfers
) -> AsyncGenerator[Response, None]:
    size = sum(map(len, call.body))
    task = asyncio.current_task()
    assert task
    origin = call.origin or Origin(ids.new())
    path = "http" if call.encoding == calls.HTTP else "grpc"
    body = Body(size)
    with reports.refusals(origin, path, call.model):
        turn = call.session or sessions.turn_in(call.headers)
        if turn and not turn.runs:
            sessions.start_or_end(call.model, call.version, turn)
            yield Response(b"", 204)
            return
        if size < _COPY_ON_THREAD_BYTES:
            _join(call.body, body.view)
        else:
            if not turn:  # a session may be on another version
                admit(call.model, call.version, size)
            await asyncio.to_thread(_join, call.body, body.view)
        visit = sessions.enter(call.model, call.version, turn, size) if turn else None
        version = visit.version if visit else admit(call.model, call.version, size)
    call = call._replace(body=())
    arrived = asyncio.Event()
    about = origin.id, version.model, call.encoding, call.deadline, path, body, size
    job = Job(*about, transfers, arrived.set, task.cancel)
    job.http = call.headers, call.query
    job.trace = origin.trace
    del body, about  # the job frees it as soon as the worker is done
    (visit or version).submit(job)
    try:
        while True:
            while (response := job.take()) is None:
                arrived.clear()
                await arrived.wait()
            if isinstance(response, Failure):
                raise response.of_call(origin.id)
            if turn and not turn.is_chosen and response.status < 400:
                response = response._replace(headers={**response.headers, ID_HEADER: turn.id})
            yield response
            if response.is_final:
                return
    finally:
        job.close()
        if visit:
            visit.leave()


def _join(parts: Sequence[bytes], target: memoryview) -> None:
    start = 0
    for part in parts:
        copy_bytes(target[start : start + len(part)], memoryview(part))
        start += len(part)
