"""How an archive reaches the nodes that run it, with no shared disk.

The head node gets a copy first. Each other node fetches the archive in parts, through Ray's tasks,
and keeps it too, in case the head is replaced. The copies are not in Ray's own temporary folder, as
any user can write to that.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorferry.errors import Error, printable
from tensorferry.files import disk
from tensorferry.files.mar import ArchiveFacts, open_as_mar, read_archive, without_tensorferry

_T = TypeVar("_T")
_HEAD = "node:__internal_head__"  # the resource that Ray gives only its head node
_PART_BYTES = 2**25


def head_node() -> dict[str, Any]:
    return dict(next(node for node in ray.nodes() if node["Alive"] and _HEAD in node["Resources"]))


def is_head() -> bool:
    return bool(head_node()["NodeID"] == ray.get_runtime_context().get_node_id())


def on_head(function: Callable[..., _T], *arguments: Any) -> _T:
    return function(*arguments) if is_head() else _in_head_worker(function, *arguments)


def _in_head_worker(function: Callable[..., _T], *arguments: Any) -> _T:
    return _in_worker(head_node()["NodeID"], function, *arguments)


def _in_worker(node: str, function: Callable[..., _T], *arguments: Any) -> _T:
    """Only a node's workers agree on its folder, as a driver may have a TMPDIR of its own."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task: Any = ray.remote(function).options(num_cpus=0, scheduling_strategy=there, max_retries=0)
    try:
        result: _T = ray.get(task.remote(*arguments))
    except Error as error:
        raise getattr(error, "cause", error) from None  # without Ray's traceback in its text
    return result


def send(archive: ArchiveFacts) -> None:
    """Copy an archive from this node's disk to the head node's."""
    if _in_head_worker(_is_kept, archive.checksum):
        return
    draft = _new_draft()
    with _opened(archive) as file:
        while part := file.read(_PART_BYTES):
            _in_head_worker(_append, draft, part)
    if not _in_head_worker(_keep, draft, archive.checksum):
        raise Error(f"{printable(str(archive.path))} changed while it was read; try again")


def unpacked(checksum: str, source: str) -> Path:
    """This node's unpacked copy. `source` is the archive's own path on the head node, if any."""
    target = _folder() / checksum
    with target.with_suffix(".lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # several replicas may start at once
        if not target.exists():
            draft = target.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            _fetch(checksum, source)
            with zipfile.ZipFile(_kept(checksum)) as contents:
                names = without_tensorferry(contents.namelist())
                with disk.parsing("the archive cannot be unpacked"):
                    contents.extractall(draft, names)
            draft.rename(target)
    return target


def _fetch(checksum: str, source: str) -> None:
    if _is_kept(checksum):
        return
    node = _node_with(checksum, source)
    if _is_kept(checksum):  # that was this one
        return
    draft = _new_draft()
    start = 0
    while part := _in_worker(node, _read, checksum, start):
        _append(draft, part)
        start += len(part)
    if not _keep(draft, checksum):
        raise Error("another node's copy of its archive is damaged")


def _node_with(checksum: str, source: str) -> str:
    alive = [node for node in ray.nodes() if node["Alive"]]
    for node in sorted(alive, key=lambda node: _HEAD not in node["Resources"]):
        with contextlib.suppress(RayError):  # the node has just died
            own = source if _HEAD in node["Resources"] else ""
            if _in_worker(node["NodeID"], _provides, checksum, own):
                return str(node["NodeID"])
    raise Error("no node has its archive any more; put it on the head node, and deploy it again")


def _opened(archive: ArchiveFacts) -> IO[bytes]:
    with disk.parsing(f"cannot read {printable(str(archive.path))}"):
        return open_as_mar(archive)


def _new_draft() -> str:
    return f"draft-{secrets.token_hex(8)}"


def _folder() -> Path:
    session = ray.get_runtime_context().get_session_name()
    folder = Path(tempfile.gettempdir(), f"tensorferry-{session}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise Error(f"other users can change {folder}, which is to hold the archives; remove it")
    return folder


# These may run on another node.


def _kept(checksum: str) -> Path:
    return _folder() / f"{checksum}.mar"


def _is_kept(checksum: str) -> bool:
    return _kept(checksum).exists()


def _append(draft: str, part: bytes) -> None:
    with (_folder() / draft).open("ab") as file:
        file.write(part)


def _keep(draft: str, checksum: str) -> bool:
    path = _folder() / draft
    try:
        if read_archive(path).checksum == checksum:
            path.rename(_kept(checksum))
    finally:
        path.unlink(missing_ok=True)
    return _is_kept(checksum)


def _provides(checksum: str, source: str) -> bool:
    if source and not _is_kept(checksum):
        draft = _new_draft()
        with contextlib.suppress(Error), _opened(read_archive(Path(source))) as file:
            while part := file.read(_PART_BYTES):
                _append(draft, part)
            _keep(draft, checksum)
    return _is_kept(checksum)


def _read(checksum: str, start: int) -> bytes:
    with _kept(checksum).open("rb") as file:
        file.seek(start)
        return file.read(_PART_BYTES)
