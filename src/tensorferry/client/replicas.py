"""Which server a call goes to.

gRPC's own round robin spreads calls over a DNS name's addresses, or a list of IP addresses, and
passes over those that are down. It sets a call's key before it picks the server, though. So where
keys differ, or a list holds names, each server gets its own channel and they take turns here.
"""

from __future__ import annotations

import ipaddress
import itertools
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Union

from tensorferry.client.grpc.auth import Auth, Token, is_loopback, takes_address
from tensorferry.client.grpc.channels import Channels, Target
from tensorferry.client.grpc.transport import GrpcTransport
from tensorferry.client.retries import NotSent
from tensorferry.errors import quoted

KeyFile = Union[str, os.PathLike[str]]

_REST_S = 1.0
_LONGEST_REST_S = 120.0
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
    # Drops a connection whose host has vanished. TorchServe punishes pings under 5 minutes apart.
    "grpc.keepalive_time_ms": 360_000,
    "grpc.keepalive_timeout_ms": 20_000,
}


@dataclass(eq=False)
class Replica:
    """One channel and its key. gRPC may spread it over several servers."""

    grpc: GrpcTransport
    unhealthy_until: float = 0.0
    timeouts: int = 0  # in a row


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
        self._look_up_at = 0.0
        self._names = [a for a in addresses if takes_address(token) and _is_remote_name(a)]
        self._found: dict[str, list[Replica]] = {}

        if key_file is None or isinstance(key_file, (str, os.PathLike)):
            finds_keys = token is None and key_file is None and any(map(is_loopback, addresses))
            one_key = not finds_keys and not takes_address(token)
            if one_key and not channels.is_secure and (uri := _list_uri(addresses)):
                self._given = [self._replica(", ".join(addresses), key_file, uri)]
            else:
                self._given = [
                    self._replica(a, key_file) for a in addresses if a not in self._names
                ]
        elif len(key_file) == len(addresses):
            self._given = [self._replica(*pair) for pair in zip(addresses, key_file)]
        else:
            raise ValueError(f"expected one key file, or {len(addresses)}, got {len(key_file)}")
        self._all = self._given

    def has_other_than(self, tried: Collection[object]) -> bool:
        return any(replica not in tried for replica in self._all)

    async def pick(self, tried: Collection[object] = ()) -> Replica:
        if self._names and (not self._all or time.monotonic() >= self._look_up_at):
            await self._look_up()
        if len(self._all) == 1:
            return self._all[0]
        now = time.monotonic()
        untried = [replica for replica in self._all if replica not in tried] or self._all
        healthy = [replica for replica in untried if replica.unhealthy_until <= now] or untried
        return healthy[next(self._turns) % len(healthy)]

    def mark_unhealthy(self, replica: Replica, *, timed_out: bool = False) -> None:
        """Let the others have its turns for a moment, or longer each time that it hangs."""
        now = time.monotonic()
        replica.timeouts += timed_out and now >= replica.unhealthy_until
        replica.unhealthy_until = now + min(
            _REST_S * 4 ** min(replica.timeouts, 4), _LONGEST_REST_S
        )
        self._look_up_at = min(self._look_up_at, now + _REST_S)

    async def _look_up(self) -> None:
        self._look_up_at = time.monotonic() + _LOOK_UP_EVERY_S
        retired, self._retired = self._retired, []  # their last calls have had time to end
        for name in self._names:
            host, _, port = name.rpartition(":")
            try:
                records = await self._channels.runtime.look_up(host)
            except (OSError, UnicodeError):
                continue  # the last answer stands
            ips = sorted({record[4][0] for record in records})
            known = {replica.grpc.address: replica for replica in self._found.get(name, [])}
            self._found[name] = [
                known.pop(address) if address in known else self._replica(address, None, name=host)
                for address in (f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in ips)
            ]
            self._retired += known.values()
        self._all = [*self._given, *itertools.chain(*self._found.values())]
        for target in {r.grpc.target for r in retired} - {r.grpc.target for r in self._all}:
            await self._channels.disconnect(target)
        if not self._all:
            raise NotSent(f"cannot reach TorchServe: DNS knows no {', '.join(self._names)}")

    def _replica(
        self, address: str, key_file: KeyFile | None, uri: str = "", name: str = ""
    ) -> Replica:
        options: dict[str, Any] = dict(_CHANNEL_OPTIONS)
        if all(map(is_loopback, address.split(", "))):
            options["grpc.enable_http_proxy"] = 0
        if not is_loopback(address):
            options["grpc.lb_policy_name"] = "round_robin"
        if name:  # which its certificate bears
            options["grpc.ssl_target_name_override"] = name
        target = Target(uri or address, tuple((options | dict(self._options)).items()))
        return Replica(
            GrpcTransport(self._channels, address, target, Auth(address, self._token, key_file))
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
    plain = address.count(":") == 1 and address.rpartition(":")[2].isdecimal()
    return plain and not is_loopback(address) and _ip_version(address) is None


def _list_uri(addresses: list[str]) -> str | None:
    """gRPC's name for several IP addresses of one kind."""
    versions = set(map(_ip_version, addresses))
    if len(addresses) < 2 or len(versions) > 1 or None in versions:
        return None
    return f"ipv{versions.pop()}:{','.join(addresses)}"
