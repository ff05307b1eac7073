"""From the addresses that a user gives to the servers behind them, and how to reach each.

Each address of a list, and each IP address of a host name, is one `Peer`. gRPC could spread calls
over those too, but the client could then not see or choose which server gets a call.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import itertools
import os
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

from tensorferry.client.auth import Auth, Token
from tensorferry.client.loopback import (
    Endpoint,
    endpoint_of,
    is_loopback,
    key_file_at,
    without_port,
)
from tensorferry.client.runtimes import Runtime
from tensorferry.errors import quoted

KeyFile = Union[str, os.PathLike[str]]

_DNS = "dns:///"
_LOCAL_SCHEMES = ("unix:", "unix-abstract:", "vsock:")
_AUTHORITY = "grpc.default_authority"
_NAME_OVERRIDE = "grpc.ssl_target_name_override"
_USE_PROXY = "grpc.enable_http_proxy"

_CHANNEL_OPTIONS = {
    "grpc.max_send_message_length": -1,
    "SingleThreadedUnaryStream": 1,  # or each chunk is handed from one thread to another
    # Left to tune itself, gRPC reads ever further ahead, and buffers much of a large reply.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 5 * 2**20,
    # gRPC's own backoff grows to two minutes, long after a server has come back.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
    # Drops a connection whose host has vanished. TorchServe refuses pings under 5 minutes apart.
    "grpc.keepalive_time_ms": 360_000,
    "grpc.keepalive_timeout_ms": 20_000,
}


class Target(NamedTuple):
    """What a gRPC channel is made from."""

    uri: str
    options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True, eq=False)
class Peer:
    """One server and its key, or several behind an address that only gRPC can resolve."""

    address: str
    auth: Auth
    target: Target
    endpoint: Endpoint | None  # None unless the address leads to one server, without a proxy
    loopback: Endpoint | None  # the endpoint, if the address is on loopback
    proxy: str | None
    authority: str  # the name under which an ingress knows it
    server_name: str  # the name that its TLS certificate must have


class Resolver:
    """The arguments are the client's. `peers` lacks those of `names` until `look_up`."""

    def __init__(
        self,
        address: str | Sequence[str],
        token: Token | None,
        key_file: KeyFile | Sequence[KeyFile] | None,
        options: Mapping[str, Any],
    ) -> None:
        addresses = _checked([address] if isinstance(address, str) else list(address))
        self._token = token
        self._options = options
        self._key_files: dict[str, KeyFile | None]
        if key_file is None or isinstance(key_file, (str, os.PathLike)):
            self._key_files = dict.fromkeys(addresses, key_file)
        elif len(key_file) == len(addresses):
            self._key_files = dict(zip(addresses, key_file))
        else:
            raise ValueError(f"expected one key file, or {len(addresses)}, got {len(key_file)}")
        self.names = [a for a in addresses if _is_remote_name(a) and not _proxy_for(a, options)]
        self._given = [self._peer(a, a) for a in addresses if a not in self.names]
        self._found: dict[str, list[Peer]] = {}

    @property
    def peers(self) -> list[Peer]:
        return [*self._given, *itertools.chain(*self._found.values())]

    async def look_up(self, runtime: Runtime) -> None:
        """An IP address that a name still has keeps its `Peer`."""
        for name in self.names:
            host, _, port = name.removeprefix(_DNS).rpartition(":")
            try:
                records = await runtime.look_up(host)
            except (OSError, UnicodeError):
                # Keep the last known addresses. If there are none, let gRPC resolve the name.
                self._found.setdefault(name, [self._peer(name, name)])
                continue
            ips = sorted({record[4][0] for record in records})
            addresses = [str(Endpoint(ip, int(port))) for ip in ips]
            known = {peer.address: peer for peer in self._found.get(name, [])}
            self._found[name] = [known.get(a) or self._peer(a, name) for a in addresses]

    def follow_localhost(self, peer: Peer) -> None:
        """After a failed connection: the server may have started on the other loopback address."""
        endpoint = peer.loopback and endpoint_of(peer.address)
        if endpoint and endpoint != peer.loopback and key_file_at(endpoint):
            moved = self._peer(peer.address, peer.address)
            self._given = [moved if each is peer else each for each in self._given]

    def _peer(self, address: str, given: str) -> Peer:
        """`given` is what the user wrote: the address itself, or a name that resolves to it."""
        name = given.removeprefix(_DNS)
        loopback = endpoint_of(address)
        place = str(loopback or address)  # given localhost, gRPC would try 127.0.0.1 and ::1
        proxy = _proxy_for(address, self._options) if given == address else None

        options: dict[str, Any] = dict(_CHANNEL_OPTIONS)
        if not is_loopback(address):
            options["grpc.lb_policy_name"] = "round_robin"
        is_localhost = loopback and not _is_ip(address)
        if given != address or (is_localhost and _NAME_OVERRIDE not in self._options):
            options[_AUTHORITY] = name  # keep the host name for TLS and for any ingress
        options |= self._options
        options[_USE_PROXY] = int(bool(proxy))  # last, so that no option sends a found key there

        port = place.rpartition(":")[2]
        is_one = _is_ip(place) and port.isdecimal() and int(port) < 2**16 and not proxy
        find_key = functools.partial(key_file_at, loopback) if loopback else None
        return Peer(
            address=address,
            auth=Auth(address, self._token, self._key_files[given], find_key),
            target=Target(place, tuple(options.items())),
            endpoint=Endpoint(without_port(place), int(port)) if is_one else None,
            loopback=loopback,
            proxy=proxy,
            authority=options.get(_AUTHORITY, name),
            server_name=options.get(_NAME_OVERRIDE) or without_port(name),
        )


def _proxy_for(address: str, options: Mapping[str, Any]) -> str | None:
    """The host and port of the HTTP proxy that gRPC is to use, without its user or password."""
    if not options.get(_USE_PROXY, 1) or is_loopback(address) or address.startswith(_LOCAL_SCHEMES):
        return None
    url = str(options.get("grpc.http_proxy", _first_set("grpc_proxy", "https_proxy", "http_proxy")))
    if not url.startswith("http://"):  # gRPC has no other kind
        return None
    host = without_port(address.removeprefix(_DNS))
    no_proxy = _first_set("no_grpc_proxy", "no_proxy")
    if urllib.request.proxy_bypass_environment(host, {"no": no_proxy}):  # type: ignore[attr-defined]
        return None
    for entry in no_proxy.split(","):  # urllib knows hosts and domains, but no networks
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return None
    return url.removeprefix("http://").rpartition("@")[2].partition("/")[0]


def _first_set(*variables: str) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


def _checked(addresses: list[str]) -> list[str]:
    for address in addresses or [""]:
        if not address or not isinstance(address, str) or address.startswith(("http:", "https:")):
            raise ValueError(
                f'expected a gRPC address like "localhost:7070", got {quoted(address)}'
            )
    return addresses


def _is_ip(address: str) -> bool:
    try:
        ipaddress.ip_address(address.rpartition(":")[0].strip("[]"))
    except ValueError:
        return False
    return True


def _is_remote_name(address: str) -> bool:
    address = address.removeprefix(_DNS)
    plain = address.count(":") == 1 and address.rpartition(":")[2].isdecimal()
    return plain and not is_loopback(address) and not _is_ip(address)
