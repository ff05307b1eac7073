"""The examples that a model was packed with. They are real requests, so they beat any guess."""

from __future__ import annotations

import contextlib
import fnmatch
from pathlib import Path
from typing import Any, BinaryIO

from tensorferry.errors import Error
from tensorferry.files import disk
from tensorferry.packages import has_model_side
from tensorferry.wire.decoder import decode
from tensorferry.wire.structure import unwrapped

_FILES = "example-*.safetensors"  # as in files/mar.py, which needs more than NumPy


def of_archive(file: BinaryIO) -> list[Any]:
    archive = disk.open_zip(file)
    names = sorted(fnmatch.filter(archive.namelist(), _FILES))
    return [unwrapped(decode(data)) for data in disk.read_members(archive, names).values()]


def of_running_model(address: str, name: str, version: str | None) -> list[Any]:
    """Workers do not serve their examples, so this works only for a `serve` on this host."""
    if not has_model_side():
        return []
    from tensorferry.engines.manage.api import FAILURES, Management, own_facts
    from tensorferry.engines.manage.finding import find_server
    from tensorferry.engines.state import State

    with contextlib.suppress(Error, *FAILURES):
        folder = find_server(address)
        state = State.read(folder)
        if state.on_ray:
            path = state.on_ray.get(name, {}).get(version or "", "")
            with disk.opened(Path(path)) as file:
                return of_archive(file)
        api = Management(state.settings, folder)
        model = api.describe(name, version)
        unpacked = folder / "store" / str(own_facts(model).get("folder", model["modelUrl"]))
        return [unwrapped(decode(path.read_bytes())) for path in sorted(unpacked.glob(_FILES))]
    return []
