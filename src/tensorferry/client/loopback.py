"""Which of this user's servers listens on a loopback address, and where its key is.

Any user of a host can listen on a free loopback address, such as [::1]:7070 beside a server on
127.0.0.1:7070. So "loopback" alone says nothing about who gets a key. `serve` records the address
that it binds. For plain `torchserve --start`, Linux's /proc shows which process listens.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import socket
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

KEY_FILE = "key_file.json"

# Beside the key file of `serve`: the IP address and port that it binds, and in which namespace.
# client/cpp/own_server.hpp reads them too.
_ADDRESS_FILE = "address"
_NETWORK_FILE = "network"
_FRONTEND = b"org.pytorch.serve.ModelServer"
_NATIVE_FRONT = b"tensorferry.engines.native"
_LISTEN = "0A"


class Endpoint(NamedTuple):
    ip: str
    port: int

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"

    def takes_calls_to(self, called: Endpoint) -> bool:
        """Whether a server that has bound this endpoint gets the connections to `called`."""
        wildcards = ["::"] if ":" in called.ip else ["::", "0.0.0.0"]
        return self.port == called.port and self.ip in (called.ip, *wildcards)


class Frontend(NamedTuple):
    """The process that holds a server's ports."""

    folder: Path  # where it was started, and so writes its keys
    listeners: list[Endpoint]  # in the order in which it opened them


def without_port(address: str) -> str:
    return re.sub(r":\d+$", "", address).strip("[]")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(without_port(address)).is_loopback
    except ValueError:
        return is_localhost(address)


def is_localhost(address: str) -> bool:
    return without_port(address).removeprefix("dns:///").lower() in ("localhost", "localhost.")


def endpoint_of(address: str) -> Endpoint | None:
    """Where calls to a loopback address go. None for any other address.

    `localhost` is 127.0.0.1, unless this user's server on that port listens only on ::1.
    """
    port = address.rpartition(":")[2]
    if not is_loopback(address) or not port.isdecimal():
        return None
    if not is_localhost(address):
        return _parsed(address)
    both = [Endpoint(ip, int(port)) for ip in ("127.0.0.1", "::1")]
    return next(filter(key_file_at, both), both[0])


def key_file_at(endpoint: Endpoint) -> Path | None:
    """The key file of this user's server at the endpoint. None if no such server is found."""
    if published := published_key(endpoint):
        return published
    frontend = frontend_at(endpoint, (_FRONTEND, _NATIVE_FRONT))  # as when no link can be made
    return frontend.folder / KEY_FILE if frontend else None


def torchserve_at(endpoint: Endpoint) -> Frontend | None:
    """This user's TorchServe, if it listens there."""
    published = published_key(endpoint)
    if published and not published.with_name("config.properties").exists():
        return None  # another engine of `serve`, which spares us the search
    return frontend_at(endpoint)


def key_links() -> Path:
    """The folder in which `serve` links its key files. Each link's name starts with the port."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(cache, "tensorferry", "keys")


def published_key(endpoint: Endpoint) -> Path | None:
    with contextlib.suppress(OSError):
        for link in sorted(key_links().glob(f"{endpoint.port}[.@]*")):
            key_file = link.resolve()
            if (bound := bound_by(key_file)) and bound.takes_calls_to(endpoint):
                return key_file
    return None


def own_network() -> int:
    """This process's network namespace. In another one, the same port is someone else's."""
    try:
        return Path("/proc/self/ns/net").stat().st_ino
    except OSError:  # not Linux
        return 0


def record_address(folder: Path, bound: object) -> None:
    (folder / _ADDRESS_FILE).write_text(str(bound))
    (folder / _NETWORK_FILE).write_text(str(own_network()))


def bound_by(key_file: Path) -> Endpoint | None:
    """The endpoint of the `serve` that wrote this key file, if that is this user's and here."""
    with contextlib.suppress(OSError, ValueError):
        # Once a server's folder is deleted, another user can make one of the same name.
        if key_file.parent.stat().st_uid == os.geteuid():
            is_here = int(key_file.with_name(_NETWORK_FILE).read_text()) == own_network()
            return _parsed(key_file.with_name(_ADDRESS_FILE).read_text()) if is_here else None
    return None


def frontend_at(endpoint: Endpoint, programs: Collection[bytes] = (_FRONTEND,)) -> Frontend | None:
    """This user's process that listens on the endpoint, if its command names one of `programs`."""
    listening = dict(_own_listeners())
    if not any(bound.takes_calls_to(endpoint) for bound in listening.values()):
        return None
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if set(programs) & set((process / "cmdline").read_bytes().split(b"\0")):
                bound = [listening[name] for name in _open_files(process) if name in listening]
                if any(each.takes_calls_to(endpoint) for each in bound):
                    return Frontend(process / "cwd", bound)
    return None


def _open_files(process: Path) -> Iterator[str]:
    """What each descriptor of a process refers to, in order. `process` is its folder in /proc."""
    for link in sorted((process / "fd").iterdir(), key=lambda link: int(link.name)):
        with contextlib.suppress(FileNotFoundError):
            yield str(link.readlink())


def _own_listeners() -> Iterator[tuple[str, Endpoint]]:
    """This user's listening sockets, each with the name that a descriptor's link has for it."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), Path("/proc/net", table).open() as rows:
            next(rows, None)  # the heading
            for row in rows:
                _, local, _, state, _, _, _, user, _, inode, *_ = row.split()
                if state == _LISTEN and int(user) == os.geteuid():
                    yield f"socket:[{inode}]", _from_table(local)


def _from_table(text: str) -> Endpoint:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    words, port = text.split(":")
    packed = b"".join(struct.pack("=I", int(word, 16)) for word in re.findall(".{8}", words))
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    # Java opens an IPv6 socket for an IPv4 address too.
    return Endpoint(socket.inet_ntop(family, packed).removeprefix("::ffff:"), int(port, 16))


def _parsed(address: str) -> Endpoint:
    ip = ipaddress.ip_address(without_port(address))
    return Endpoint(str(ip), int(address.rpartition(":")[2]))
