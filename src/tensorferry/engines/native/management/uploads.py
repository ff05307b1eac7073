"""Receives the archive that `deploy` sends, as a file in the server's own folder."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from starlette.requests import Request

from tensorferry.protocol.calls import Failure

_PAUSE_S = 60.0  # after which a silent upload is given up
_WRITE_BYTES = 2**22


@contextlib.asynccontextmanager
async def received(request: Request) -> AsyncIterator[Path]:
    """Check the request's key first. The file is deleted at the end of the block."""
    _check_length(request.headers.get("content-length", ""))
    with contextlib.ExitStack() as cleanup:
        try:
            folder = tempfile.mkdtemp(prefix="upload-", dir=Path.cwd())
            cleanup.callback(_delete, folder)
            path = Path(folder, "archive.mar")
            with path.open("wb") as file:
                await _copy(request, file)
        except OSError as error:
            raise _no_room(f"it could not be written ({error.strerror})") from None
        yield path


def check_room(size: int) -> None:
    free = shutil.disk_usage(Path.cwd()).free
    if size > free:
        raise _no_room(f"it needs {size:,} bytes, and {free:,} are free")


def _check_length(length: str) -> None:
    if not length.isdecimal() or not int(length):
        text = "expected the body to be a .mar file, with a Content-Length"
        raise Failure(text, 411, "BadRequestException", "INVALID_ARGUMENT")
    check_room(2 * int(length))  # it is unpacked too


async def _copy(request: Request, file: BinaryIO) -> None:
    parts = request.stream()
    unwritten = bytearray()
    while part := await _next_part(parts):
        unwritten += part
        if len(unwritten) >= _WRITE_BYTES:
            await asyncio.to_thread(file.write, unwritten)
            unwritten.clear()
    await asyncio.to_thread(file.write, unwritten)


async def _next_part(parts: AsyncIterator[bytes]) -> bytes:
    """Empty at the end of the body."""
    try:
        return await asyncio.wait_for(parts.__anext__(), _PAUSE_S)
    except asyncio.TimeoutError:
        text = f"nothing more of the archive came for {_PAUSE_S:g} s"
        raise Failure(text, 408, "RequestTimeoutException", "DEADLINE_EXCEEDED") from None


def _delete(folder: str) -> None:
    """On a thread, as a large file takes a while."""
    asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, folder, True)


def _no_room(why: str) -> Failure:
    text = f"the server's temporary folder has no room for the archive: {why}"
    return Failure(text, 507, "InsufficientStorageException", "RESOURCE_EXHAUSTED")
