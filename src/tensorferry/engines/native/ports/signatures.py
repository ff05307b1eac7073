"""Finds out what each version takes and gives, without loading any."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import weakref
from pathlib import Path
from typing import Any

from tensorferry.engines.native.models import Models
from tensorferry.engines.native.versions import Version
from tensorferry.errors import Error, printable
from tensorferry.files.mar import EXAMPLE_FILES, SIGNATURE_FILE
from tensorferry.interop.openapi import operations
from tensorferry.interop.openapi.document import Entry
from tensorferry.interop.openapi.examples import read_example
from tensorferry.protocol import calls
from tensorferry.protocol.calls import Call
from tensorferry.wire.decoder import decode
from tensorferry.wire.header import write_header

_PROBE = write_header({}, {"value": None, "call": {"ask": "signature"}})
_WAIT_S = 3.0  # for a probe, which waits in the queue like any call
_log = logging.getLogger(__name__)


class Signatures:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._known: weakref.WeakKeyDictionary[Version, operations.Operation]
        self._known = weakref.WeakKeyDictionary()
        self._probes: dict[Version, asyncio.Future[None]] = {}

    async def entries(self) -> list[Entry]:
        versions = [
            (version, number == model.default)
            for model in self._models.by_name.values()
            for number, version in model.versions.items()
        ]
        for version, _ in versions:
            if version not in self._known:
                await self._learn(version)
        if self._probes:  # one that takes longer goes on, and serves a later request
            await asyncio.wait(list(self._probes.values()), timeout=_WAIT_S)
        return [
            Entry(
                version.model.name,
                version.model.version,
                is_default,
                self._known.get(version) or operations.UNKNOWN_YET,
            )
            for version, is_default in versions
        ]

    async def _learn(self, version: Version) -> None:
        if stored := await asyncio.to_thread(_stored, version.folder):
            self._known[version] = stored
            return
        ready = [each for each in version.workers if each.is_ready and not each.is_leaving]
        if not ready or version in self._probes:
            return
        if ready[0].facts["shares_passes"] is None:  # only a TensorHandler reports that
            self._known[version] = operations.OWN_FORMATS
            return
        probe = self._probes[version] = asyncio.ensure_future(self._probe(version))
        probe.add_done_callback(lambda _: self._probes.pop(version))

    async def _probe(self, version: Version) -> None:
        call = Call(version.model.name, version.model.version, calls.MESSAGE, [_PROBE])
        with contextlib.suppress(Error):  # such as a full queue; the next request asks again
            replies = [bytes(response.body) async for response in self._models.run(call)]
            self._known[version] = await asyncio.to_thread(_answered, replies[-1], version.folder)


def _stored(folder: Path) -> operations.Operation | None:
    try:
        signature = json.loads((folder / SIGNATURE_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return _operation(signature, folder)


def _answered(reply: bytes, folder: Path) -> operations.Operation:
    try:
        signature = decode(reply, arrays="numpy")
    except Error:
        return operations.OWN_FORMATS
    return _operation(signature, folder)


def _operation(signature: Any, folder: Path) -> operations.Operation:
    first = min(folder.glob(EXAMPLE_FILES), default=None)
    try:
        return operations.operation(signature, read_example(first) if first else None)
    except Exception as error:  # one damaged archive must not hide the other models
        _log.warning("a signature cannot be described: %s", printable(repr(error)))
        return operations.OWN_FORMATS
