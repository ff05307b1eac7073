"""Which server a call goes to.

Each address of a list, and each IP address of a host name, is a replica, and they take turns. gRPC
could spread the calls too, but the client could then not see or choose which server gets a call.
"""

from __future__ import annotations

import functools
import ipaddress
import itertools
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Union

from tensorferry.client.call import Call
from tensorferry.client.grpc.auth import Auth, Token, is_loopback, without_port
from tensorferry.client.grpc.channels import Channels, Target
from tensorferry.client.grpc.proxies import proxy_for
from tensorferry.client.grpc.transport import GrpcTransport
from tensorferry.client.loopback import Endpoint, endpoint_of, key_file_at
from tensorferry.errors import quoted

KeyFile = Union[str, os.PathLike[str]]

_DNS = "dns:///"
_NAME_OVERRIDE = "grpc.ssl_target_name_override"
_SKIP_S = 1.0
_LONGEST_SKIP_S = 120.0
_LOOK_UP_EVERY_S = 30.0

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


@dataclass(eq=False)
class Replica:
    """One server and its key, or several behind an address that only gRPC can resolve."""

    grpc: GrpcTransport
    auth: Auth
    endpoint: Endpoint | None  # None unless the channel leads to one server, without a proxy
    authority: str  # the name under which a proxy knows it
    server_name: str  # the name that its TLS certificate must have
    unhealthy_until: float = 0.0
    timeouts: int = 0  # in a row
    is_listed: bool = True  # false once its name no longer resolves to it


class Replicas:
    def __init__(
        self,
        channels: Channels,
        address: str | Sequence[str],
        token: Token | None,
        key_file: KeyFile | Sequence[KeyFile] | None,
        options: Mapping[str, Any],
    ) -> None:
        addresses = _checked([address] if isinstance(address, str) else list(address))
        self._channels, self._token, self._options = channels, token, options
        self._turns = itertools.count()
        self._retired: list[Replica] = []
        self._found: dict[str, list[Replica]] = {}
        self._look_up_at = 0.0
        self._key_files: dict[str, KeyFile | None]
        if key_file is None or isinstance(key_file, (str, os.PathLike)):
            self._key_files = dict.fromkeys(addresses, key_file)
        elif len(key_file) == len(addresses):
            self._key_files = dict(zip(addresses, key_file))
        else:
            raise ValueError(f"expected one key file, or {len(addresses)}, got {len(key_file)}")

        self._names = [a for a in addresses if _is_remote_name(a) and not proxy_for(a, options)]
        self._given = [self._replica(a, a) for a in addresses if a not in self._names]
        self._all = self._given

    def has_other_than(self, tried: Collection[object]) -> bool:
        return any(replica not in tried for replica in self._all) or (
            bool(self._names) and not self._look_up_at
        )

    async def pick(self, call: Call, tried: Collection[object] = ()) -> Replica:
        if self._names and (not self._all or time.monotonic() >= self._look_up_at):
            await self._look_up()
        call.has_replicas = len(self._all) > 1
        if not call.has_replicas:
            return self._all[0]
        now = time.monotonic()
        untried = [replica for replica in self._all if replica not in tried] or self._all
        healthy = [replica for replica in untried if replica.unhealthy_until <= now] or untried
        return healthy[next(self._turns) % len(healthy)]

    def mark_unhealthy(self, replica: Replica, *, timed_out: bool = False) -> None:
        """Skip the replica for a moment, and for longer after each consecutive timeout."""
        now = time.monotonic()
        replica.timeouts += timed_out and now >= replica.unhealthy_until
        replica.unhealthy_until = now + min(
            _SKIP_S * 4 ** min(replica.timeouts, 4), _LONGEST_SKIP_S
        )
        self._look_up_at = min(self._look_up_at, now + _SKIP_S)

    def follow_localhost(self, replica: Replica) -> None:
        """After a failed connection: the server may have started on the other loopback address."""
        address = replica.grpc.address
        endpoint = replica.grpc.endpoint and endpoint_of(address)
        if endpoint and endpoint != replica.grpc.endpoint and key_file_at(endpoint):
            moved = self._replica(address, address)
            self._given = [moved if each is replica else each for each in self._given]
            self._all = [moved if each is replica else each for each in self._all]

    async def _look_up(self) -> None:
        self._look_up_at = time.monotonic() + _LOOK_UP_EVERY_S
        retired, self._retired = self._retired, []  # their last calls have had time to end
        for name in self._names:
            host, _, port = name.removeprefix(_DNS).rpartition(":")
            try:
                records = await self._channels.runtime.look_up(host)
            except (OSError, UnicodeError):
                # Keep the last known addresses. If there are none, let gRPC resolve the name.
                self._found.setdefault(name, [self._replica(name, name)])
                continue
            ips = sorted({record[4][0] for record in records})
            known = {replica.grpc.address: replica for replica in self._found.get(name, [])}
            self._found[name] = [
                known.pop(address) if address in known else self._replica(address, name)
                for address in (f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in ips)
            ]
            self._retired += known.values()
        self._all = [*self._given, *itertools.chain(*self._found.values())]
        for replica in retired:
            replica.is_listed = False
        for target in {r.grpc.target for r in retired} - {r.grpc.target for r in self._all}:
            await self._channels.disconnect(target)

    def _replica(self, address: str, given: str) -> Replica:
        """`given` is what the user wrote: the address itself, or a name that resolves to it."""
        options: dict[str, Any] = dict(_CHANNEL_OPTIONS)
        authority = given.removeprefix(_DNS)
        if is_loopback(address):
            options["grpc.enable_http_proxy"] = 0
        else:
            options["grpc.lb_policy_name"] = "round_robin"
        if given != address:  # keep the host name for TLS and for any ingress
            options |= {"grpc.default_authority": authority, "grpc.enable_http_proxy": 0}
        # Given a name, gRPC would try both 127.0.0.1 and ::1, whoever listens there.
        endpoint = endpoint_of(address)
        if endpoint and not _ip_version(address) and _NAME_OVERRIDE not in self._options:
            options["grpc.default_authority"] = authority
        options |= self._options
        place = str(endpoint or address)
        target = Target(place, tuple(options.items()))
        find = functools.partial(key_file_at, endpoint) if endpoint else None
        auth = Auth(address, self._token, self._key_files[given], find)
        grpc = GrpcTransport(self._channels, address, target, auth, endpoint)
        host, port = without_port(place), place.rpartition(":")[2]
        is_one = _ip_version(place) and port.isdecimal() and int(port) < 2**16
        one = Endpoint(host, int(port)) if is_one and not proxy_for(address, options) else None
        server_name = options.get(_NAME_OVERRIDE) or without_port(authority)
        return Replica(
            grpc, auth, one, options.get("grpc.default_authority", authority), server_name
        )


def _checked(addresses: list[str]) -> list[str]:
    for address in addresses or [""]:
        if not address or not isinstance(address, str) or address.startswith(("http:", "https:")):
            raise ValueError(
                f'expected a gRPC address like "localhost:7070", got {quoted(address)}'
            )
    return addresses


def _ip_version(address: str) -> int | None:
    try:
        return ipaddress.ip_address(address.rpartition(":")[0].strip("[]")).version
    except ValueError:
        return None


def _is_remote_name(address: str) -> bool:
    address = address.removeprefix(_DNS)
    plain = address.count(":") == 1 and address.rpartition(":")[2].isdecimal()
    return plain and not is_loopback(address) and _ip_version(address) is None
