"""Finds the folder of the `serve` that listens on an address of this host."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from tensorferry.client.loopback import key_links, own_network
from tensorferry.engines import settings as server_settings
from tensorferry.engines.info import ServerInfo
from tensorferry.errors import Error, Unavailable, quoted


def find_server(address: str) -> Path:
    """`address` may have any of the server's ports."""
    match = re.fullmatch(r"(?:https?://)?\[?([^/\s]+?)\]?:([0-9]{1,5})/?", address.strip())
    if match is None:
        raise Error(f"expected an address such as localhost:7070, got {quoted(address)}")
    if not _is_this_host(match[1]):
        raise Error(
            f"{quoted(match[1])} is not this host. To manage a server there, give the address of "
            "its management port, such as HOST:8081, and its management key with --key-file"
        )
    running = dict(_running())
    listeners = {f: server_settings.endpoints(info.settings) for f, info in running.items()}
    found = [f for f, each in listeners.items() if int(match[2]) in (port for _, port in each)]
    if found:  # two servers can use one port, on different addresses
        wanted = match[1].replace("localhost", "127.0.0.1"), int(match[2])
        return next((folder for folder in found if wanted in listeners[folder]), found[0])
    others = [server_settings.grpc_address(info.settings) for info in running.values()]
    raise Unavailable(
        f"no `tensorferry serve` of yours is on port {match[2]}. "
        + (
            f"Give --address, one of {', '.join(others)}"
            if others
            else "Start one; a plain `torchserve --start` is managed with its own REST API, and a "
            "Ray cluster with `serve deploy`"
        )
    )


def _is_this_host(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except (OSError, TypeError):
        return False
    return True


def _running() -> Iterator[tuple[Path, ServerInfo]]:
    """This user's running servers on this network, newest first.

    They are found through both their key links and the temporary folders, as a server may have
    another TMPDIR than this process, or no home folder for its link.
    """
    linked = (link.resolve().parent for link in key_links().glob("*.json"))
    tops = ["/tmp", os.environ.get("TMPDIR") or "/tmp"]
    with contextlib.suppress(OSError):  # it finds no folder if the disk is full
        tops.append(tempfile.gettempdir())
    nearby = (f for top in tops for f in Path(top).glob("tensorferry-*"))
    found = []
    for folder in {*linked, *(folder.resolve() for folder in nearby)}:
        with contextlib.suppress(OSError, ValueError, TypeError):
            if folder.stat().st_uid == os.geteuid():
                found.append((folder, ServerInfo.read(folder)))
    for folder, info in sorted(found, key=lambda each: -each[1].started):
        if info.network == own_network() and psutil.pid_exists(info.owner):
            yield folder, info
