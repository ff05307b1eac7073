"""Reads a model archive's manifest, config and signature, without running any of its code."""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import yaml
from packaging.version import InvalidVersion, Version

from tensorferry.errors import DecodeError, Error
from tensorferry.files import disk
from tensorferry.files.members import MANIFEST as MANIFEST
from tensorferry.files.members import NOT_WHOLE, Members, is_tar_gz, members_of
from tensorferry.files.needs import RUNTIME_FILE, Needs, needs_of_archive
from tensorferry.interop.bounds import within
from tensorferry.interop.json_text import load_json
from tensorferry.wire.lookalikes import FileKind

SIGNATURE_FILE = "tensorferry-signature.json"
BATCHING_FILE = "tensorferry-batching.json"
EXAMPLE_FILES = "example-*.safetensors"
PICKLED_HANDLER = "packed_handler.pkl"
# The folders that an archive's copy of tensorferry has: worker/, and the layers below it.
WORKER_FOLDERS = ("worker", "runner", "files", "interop", "protocol", "wire")

DEFAULTED = "defaultedByPack"  # lists the config's keys that pack set, and not the user
# TorchServe's frontend holds a request for up to this many milliseconds to fill a batch. With a
# shorter delay, the callers of one batch come back too late to join the next. The native server
# ignores this default, and uses only a delay that the user set.
DEFAULT_DELAY = {"maxBatchDelay": 5, DEFAULTED: ["maxBatchDelay"]}
_TORCHSERVE_BATCH_DELAY_MS = 100

# The keys of a config that only TorchServe's Java frontend can honour.
FRONTEND_ONLY_KEYS = (
    "asyncCommunication",
    "clientTimeoutInMills",
    "continuousBatching",
    "parallelType",
    "sequenceBatching",
    "torchrun",
    "useJobTicket",
    "useVenv",
)


class NoManifest(DecodeError):
    """The file is whole, but holds no model."""


class ArchiveFacts(NamedTuple):
    path: Path
    name: str
    version: str
    handler: str
    config: dict[str, Any]
    signature: dict[str, Any] | None
    files: dict[str, int]  # each file's size, by its name
    needs: Needs | None = None  # known only if `pack` made it
    requirements: bytes = b""  # the content of its requirements file
    checksum: str = ""  # of its files, whenever and in whatever format they were packed
    is_default: bool = False  # a snapshot has made it its model's default version

    @property
    def examples(self) -> list[str]:
        return sorted(fnmatch.filter(self.files, EXAMPLE_FILES))


def is_archive(path: Path) -> bool:
    """Whether it is a .mar. Reads only its directory, as it may be larger than the size limit."""
    if not path.is_file():  # a pipe can be read only once
        return False
    with disk.opened(path) as file:
        is_zip = FileKind.ZIP.magic.match(file.read(4)) is not None
        return is_zip and MANIFEST in disk.open_zip(file).namelist()


def read_archive(path: Path) -> ArchiveFacts:
    """Of a .mar, a .tar.gz or an unpacked folder."""
    with members_of(path) as members, within(NOT_WHOLE):
        return archive_facts(members, path)


def archive_facts(archive: Members, path: Path) -> ArchiveFacts:
    read = archive.read
    files = {member.name: member.size for member in archive.listing}
    if MANIFEST not in files:
        raise NoManifest(f"it has no {MANIFEST}. If it is a model, pack it first")
    manifest = load_json(read(MANIFEST))
    model = manifest.get("model") if isinstance(manifest, dict) else None
    if not isinstance(model, dict) or not isinstance(name := model.get("modelName"), str):
        raise DecodeError("its manifest names no model")
    config = None
    if "configFile" in model:
        # As TorchServe's worker reads it, without the stricter rules for a config given to pack.
        with within("its config"), disk.parsing("not valid YAML"):
            config = yaml.safe_load(disk.unicode_text(read(str(model["configFile"]))))
    signature = load_json(read(SIGNATURE_FILE)) if SIGNATURE_FILE in files else None
    if not isinstance(config or {}, dict) or not isinstance(signature, (dict, type(None))):
        raise DecodeError("its config and its signature have to be mappings")
    disk.check_expanded_size(config)
    disk.check_expanded_size(signature)
    version = str(model.get("modelVersion", "1.0"))
    handler = str(model.get("handler", ""))
    with disk.parsing(f"its {RUNTIME_FILE} is damaged"):
        record = load_json(read(RUNTIME_FILE)) if RUNTIME_FILE in files else None
        needs = needs_of_archive(record, files)
    listed = str(model.get("requirementsFile"))
    wanted = read(listed) if listed in files else b""
    facts = config or {}, signature, files, needs, wanted, _checksum(archive, manifest)
    return ArchiveFacts(path, name, version, handler, *facts)


def _checksum(archive: Members, manifest: Mapping[str, Any]) -> str:
    """Packing the same files again changes their order and `createdOn`, which do not count."""
    members = sorted(archive.listing, key=lambda member: member.name)
    listing = [tuple(member) for member in members if member.name != MANIFEST]
    undated = {key: value for key, value in manifest.items() if key != "createdOn"}
    return hashlib.sha256(ascii([listing, undated]).encode()).hexdigest()


def unpack(archive: ArchiveFacts, folder: Path, names: Iterable[str] | None = None) -> None:
    """Extract the named files, or all of them. Fails if the archive changed since it was read."""
    with members_of(archive.path) as members:
        if archive_facts(members, archive.path).checksum != archive.checksum:
            raise Error("it changed while it was read; try again")
        with disk.parsing("it cannot be unpacked"):
            members.extract(folder, names)


def open_as_mar(archive: ArchiveFacts) -> BinaryIO:
    """To send or to keep. Another format comes as a temporary .mar, with the same checksum."""
    if not archive.path.is_dir() and not is_tar_gz(archive.path):
        return archive.path.open("rb")
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(tempfile.TemporaryFile())
        with members_of(archive.path) as members, zipfile.ZipFile(file, "w") as mar:
            for name, _, _ in members.listing:
                with members.open(name) as source, mar.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
        file.seek(0)
        on_error.pop_all()
    return file


def without_tensorferry(names: Iterable[str]) -> list[str]:
    """Leave out the archive's copy of tensorferry, for a process that uses the installed one."""
    return [name for name in names if not name.startswith("tensorferry/")]


def batch_delay(config: Mapping[str, Any], batch_size: int) -> float:
    """The longest that TorchServe holds a request to fill a batch, in seconds."""
    if batch_size == 1:
        return 0
    delay = config.get("maxBatchDelay")
    return (delay if type(delay) is int and delay > 0 else _TORCHSERVE_BATCH_DELAY_MS) / 1000


def version_order(version: str) -> tuple[Any, ...]:
    """A sort key: 2.0 < 10.0rc1 < 10.0. Text that is no version number sorts before those."""
    try:
        return True, Version(version), version
    except InvalidVersion:
        return False, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(32), version), version


def in_version_order(archives: Iterable[ArchiveFacts]) -> list[ArchiveFacts]:
    """Each model's archives from the lowest version to the highest, which is its default.

    A version such as a commit hash has no order. So for a model that has one, the archives that
    `pack` kept as NAME@VERSION.mar come first, in the order in which they were made.
    """
    archives = list(archives)
    unordered = {archive.name for archive in archives if not version_order(archive.version)[0]}

    def key(archive: ArchiveFacts) -> tuple[float, tuple[Any, ...]]:
        made = math.inf
        if archive.name in unordered and archive.path.name.startswith(f"{archive.name}@"):
            made = 0
            with contextlib.suppress(OSError):  # it may have been deleted since it was read
                made = archive.path.stat().st_mtime
        return made, version_order(archive.version)

    return sorted(archives, key=key)
