"""Server-sent events, by which HTTP callers get a stream. A worker gives each value as JSON."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable

from tensorferry.protocol.calls import AS_EVENT, Failure, Response


async def as_events(
    responses: AsyncGenerator[Response, None], json_of: Callable[[Failure], bytes]
) -> AsyncGenerator[Response, None]:
    """The last event is `end` or `error`. A call that fails at once keeps its status."""
    has_begun = False
    try:
        async for response in responses:
            has_begun = has_begun or AS_EVENT in response.headers
            yield response._replace(body=_event_for(response)) if has_begun else response
    except Failure as failure:
        if not has_begun:
            raise
        yield Response(_event(b"error", json_of(failure)))
    finally:
        await responses.aclose()


def _event_for(response: Response) -> bytes:
    if response.status >= 400:
        return _event(b"error", bytes(response.body))
    return _event(b"end", b"{}") if response.is_final else _event(b"", bytes(response.body))


def _event(name: bytes, document: bytes) -> bytes:
    lines = [b"event: " + name] if name else []
    lines += [b"data: " + line for line in document.splitlines()]
    return b"\n".join([*lines, b"\n"])
