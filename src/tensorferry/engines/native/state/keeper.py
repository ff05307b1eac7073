"""Records each change that the management API has made, and saves it off the front's loop."""

from __future__ import annotations

import asyncio
import copy
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

from tensorferry.engines import store
from tensorferry.engines.native.state.file import (
    ModelState,
    StateFile,
    VersionState,
    copy_name,
    short,
)
from tensorferry.engines.native.state.restoring import Start
from tensorferry.errors import Error, printable
from tensorferry.files.mar import ArchiveFacts, open_as_mar
from tensorferry.protocol.calls import Model

_log = logging.getLogger(__name__)


class Keeper:
    """It records only what the operator did, so a flag's value lasts no longer than the flag."""

    def __init__(self, start: Start) -> None:
        self._file = StateFile(start.path) if start.path else None
        self._saved = start.state
        self._state = copy.deepcopy(start.state)
        self._not_copied: dict[str, str] = {}  # why, by the name that the copy should have
        self._writing = asyncio.Lock()
        self._saves: set[asyncio.Future[list[str]]] = set()

    def added(self, model: Model, chosen: Mapping[str, Any], *, was_loaded: bool = False) -> None:
        """Give its archive to `save` next."""
        kept = self._model(model.name)
        kept.removed.pop(short(model.checksum), None)
        version = self._version(model)
        version.chosen = store.overridden(version.chosen if was_loaded else {}, chosen)
        version.archive = copy_name(model.name, model.version, model.checksum)

    def resized(self, model: Model, sizes: Mapping[str, int]) -> None:
        version = self._version(model)
        version.chosen = store.overridden(version.chosen, sizes)

    def keep_for_later(self, name: str, sizes: Mapping[str, int]) -> None:
        kept = self._model(name)
        kept.sizes = store.overridden(kept.sizes, sizes)

    def sizes_of(self, name: str) -> Mapping[str, int]:
        return self._model(name).sizes

    def switched(
        self, name: str, default: str, earlier: Sequence[str], loaded: Iterable[Model]
    ) -> None:
        kept = self._model(name)
        kept.default = default
        kept.earlier_defaults = list(earlier)
        kept.seen = sorted({*kept.seen, *(short(model.checksum) for model in loaded)})

    def removed(self, model: Model, *, was_last: bool) -> None:
        kept = self._model(model.name)
        kept.removed[short(model.checksum)] = model.version
        kept.versions.pop(model.version, None)
        kept.seen = [each for each in kept.seen if each not in kept.removed]
        kept.earlier_defaults = [each for each in kept.earlier_defaults if each != model.version]
        if kept.default == model.version:  # a flag or a new archive had taken its place
            kept.default = ""
            kept.earlier_defaults = []
        if was_last:
            self._state[model.name] = ModelState(removed=kept.removed)

    async def save(self, name: str, added: ArchiveFacts | None = None) -> list[str]:
        """Returns warnings for the operator. It goes on even if the request is cancelled."""
        if self._file is None:
            return []
        target = copy_name(name, added.version, added.checksum) if added else ""
        source = None
        try:  # now, as an upload is deleted with its request
            if added and added.path.is_dir():  # which is slow to pack, and is no upload
                source = await asyncio.to_thread(open_as_mar, added)
            elif added:
                source = added.path.open("rb")
        except (OSError, Error) as error:
            self._not_copied[target] = getattr(error, "strerror", None) or str(error)
        saving = asyncio.ensure_future(self._save(self._file, name, target, source))
        self._saves.add(saving)
        saving.add_done_callback(self._saves.discard)
        return await asyncio.shield(saving)

    async def _save(
        self, file: StateFile, name: str, target: str, source: BinaryIO | None
    ) -> list[str]:
        if source:
            await self._copy(file, target, source)
        warnings = [
            f"{name} {number} is loaded, but could not be saved in {file.copies}, so it would be "
            f"missing after a restart: {self._not_copied[version.archive]}"
            for number, version in self._model(name).versions.items()
            if version.archive in self._not_copied
        ]
        if why := await self._why_not_written(file, name):
            warnings = [
                f"the change to {name} is in effect, but could not be saved in {file.path}, so a "
                f"restart would undo it: {why}"
            ]
        warnings = list(map(printable, warnings))
        for warning in warnings:
            _log.warning("%s", warning)
        return warnings

    async def _copy(self, file: StateFile, target: str, source: BinaryIO) -> None:
        self._not_copied.pop(target, None)
        try:
            with source:
                await asyncio.to_thread(file.add_copy, target, source)
        except OSError as error:
            self._not_copied[target] = error.strerror or str(error)

    async def _why_not_written(self, file: StateFile, name: str) -> str | None:
        try:
            if name in await self._write(file):
                return f"another server has changed {name} there; give each its own --state-file"
        except OSError as error:
            return error.strerror or str(error)
        except Error as error:
            return str(error)
        return None

    async def _write(self, file: StateFile) -> list[str]:
        """Includes earlier changes that could not be saved. Returns the models that it left out."""
        async with self._writing:
            changed = {n: m for n, m in self._state.items() if m != self._saved.get(n)}
            changed = copy.deepcopy(changed)
            if not changed:
                return []
            left_out = await asyncio.to_thread(file.update, self._saved, changed)
            self._saved = self._saved | {n: m for n, m in changed.items() if n not in left_out}
            return left_out

    def _model(self, name: str) -> ModelState:
        return self._state.setdefault(name, ModelState())

    def _version(self, model: Model) -> VersionState:
        versions = self._model(model.name).versions
        kept = versions.get(model.version)
        if kept is None or kept.checksum != short(model.checksum):
            kept = versions[model.version] = VersionState(short(model.checksum))
        return kept
