"""Default versions, and the model store of a TorchServe, which holds each archive unpacked.

TorchServe would unpack an archive anyway, and takes a folder as well. With a folder, the workers
and the batch size can be overridden, and the user may replace or delete the archive at any time.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from tensorferry.engines import settings as server_settings
from tensorferry.engines.info import ServerInfo
from tensorferry.errors import Error, listed, quoted
from tensorferry.files.mar import (
    DEFAULT_DELAY,
    MANIFEST,
    ArchiveFacts,
    in_version_order,
    unpack,
)

_CONFIG_FILE = "tensorferry-served.yaml"
_TIMEOUTS = {
    "responseTimeout": "default_response_timeout",
    "startupTimeout": "default_startup_timeout",
}


def choices(workers: int | Sequence[int] | None, batch_size: int | None) -> dict[str, int]:
    """For a range of workers, `workers` is the least and `max_workers` the most."""
    given = {"workers": workers, "batch_size": batch_size}
    sizes: dict[str, int] = {}
    for name, count in given.items():
        if name == "workers" and isinstance(count, (tuple, list)):
            sizes |= _range_of(count)
        elif type(count) is int and count >= 1:
            sizes[name] = count
        elif count is not None:
            raise Error(f"expected {name} to be 1 or more, got {quoted(count)}")
    return sizes


def overridden(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Choices, of which later ones win. A number of workers replaces a whole range."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "workers" in layer:
            merged.pop("max_workers", None)
        merged |= layer
    return merged


def _range_of(workers: Sequence[int]) -> dict[str, int]:
    is_pair = [type(count) for count in workers] == [int, int]
    if not is_pair or not 0 <= workers[0] <= workers[1] or workers[1] < 1:
        raise Error(f"expected a range of workers such as (0, 4), got {quoted(workers)}")
    least, most = workers
    return {"workers": least} if least == most else {"workers": least, "max_workers": most}


def workers_for(archive: ArchiveFacts, chosen: Mapping[str, int], info: ServerInfo) -> int | None:
    """The number of workers. With None, TorchServe starts one for each GPU or core."""
    counts = [
        chosen.get("workers"),
        archive.config.get("minWorkers"),
        server_settings.of_version(info.settings, archive.name, archive.version).get("minWorkers"),
        info.settings.get("default_workers_per_model"),
    ]
    return next((int(str(n)) for n in counts if re.fullmatch("[1-9][0-9]*", str(n))), None)


def default_versions(
    archives: Iterable[ArchiveFacts], given: Mapping[str, object], settings: Mapping[str, str]
) -> dict[str, str]:
    """For each model: the one asked for, the one marked in the settings, or the highest."""
    asked = {name: str(version) for name, version in given.items()}  # 2.0 may come as a number
    versions: dict[str, list[str]] = {}
    marked: dict[str, str] = {}
    for archive in in_version_order(archives):
        versions.setdefault(archive.name, []).append(archive.version)
        if archive.is_default or server_settings.marks_default(
            settings, archive.name, archive.version
        ):
            marked[archive.name] = archive.version
    for name, version in asked.items():
        if name not in versions:
            raise Error(f"there is no model {quoted(name)} to serve, only {listed(versions)}")
        if version not in versions[name]:
            raise Error(f"{name} has no version {quoted(version)}, only {listed(versions[name])}")
    return {name: each[-1] for name, each in versions.items()} | marked | asked


def add(folder: Path, info: ServerInfo, archive: ArchiveFacts, chosen: Mapping[str, int]) -> str:
    """Unpack an archive for TorchServe, and return the `url` by which to register it."""
    target = _new_entry(folder, archive)
    try:
        unpack(archive, target)
        manifest = json.loads((target / MANIFEST).read_bytes())
        manifest["model"] |= {"modelName": archive.name, "modelVersion": archive.version}
        if archive.config or chosen:
            config = _config(archive, chosen, info)
            (target / _CONFIG_FILE).write_text(yaml.safe_dump(config, sort_keys=False))
            manifest["model"]["configFile"] = _CONFIG_FILE
        (target / MANIFEST).write_text(json.dumps(manifest))
    except BaseException:
        shutil.rmtree(target, ignore_errors=True)
        raise
    if server_settings.WORKFLOW_STORE in info.settings:
        _link_for_workflows(folder, archive)
    return str(target) if "model_store" in info.settings else target.name


def is_from(entry: str, archive: ArchiveFacts) -> bool:
    return Path(entry).name.startswith(_prefix_for(archive))


def delete(folder: Path, entry: str) -> None:
    store = folder / "store"
    if store / entry in store.iterdir():  # a user may register any folder
        shutil.rmtree(store / entry, ignore_errors=True)


def _link_for_workflows(folder: Path, archive: ArchiveFacts) -> None:
    """A workflow names its models by their files, which TorchServe looks for in its store."""
    path = Path(os.path.abspath(archive.path))  # noqa: PTH100  # which keeps a link's own name
    link = folder / "store" / path.name
    link.unlink(missing_ok=True)
    link.symlink_to(path)


def _new_entry(folder: Path, archive: ArchiveFacts) -> Path:
    return Path(tempfile.mkdtemp(prefix=_prefix_for(archive), dir=folder / "store"))


def _prefix_for(archive: ArchiveFacts) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', archive.name)[:40]}-{archive.checksum[:16]}-"


def _config(archive: ArchiveFacts, chosen: Mapping[str, int], info: ServerInfo) -> dict[str, Any]:
    own = server_settings.of_version(info.settings, archive.name, archive.version)
    config = dict(archive.config)
    if not config:  # TorchServe ignores the server's timeouts for an archive that has a config
        for key, setting in _TIMEOUTS.items():
            if re.fullmatch("[0-9]+", seconds := str(own.get(key, info.settings.get(setting)))):
                config[key] = int(seconds)
    if workers := workers_for(archive, chosen, info):
        most = None if "workers" in chosen else config.get("maxWorkers", own.get("maxWorkers"))
        most = max(most, workers) if type(most) is int else workers
        config |= {"minWorkers": workers, "maxWorkers": most}  # TorchServe needs both
    if "batch_size" in chosen:
        config["batchSize"] = chosen["batch_size"]
        if "maxBatchDelay" not in {**own, **config}:
            config |= DEFAULT_DELAY
    return config
