"""Which HTTP proxy gRPC uses for a connection. No API reports that, so this follows its rules."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Mapping
from typing import Any

# The first that is set decides, even if it is empty. gRPC reads no upper-case ones.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXEMPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")
_LOCAL_SCHEMES = ("unix:", "unix-abstract:", "vsock:")
_SCHEME = re.compile(r"(dns|ipv4|ipv6|xds):(?!\d+$)(//[^/]*)?/?")
_PROXY_URL = re.compile(r"http://(?:[^/?#]*@)?([^@/?#]+)(?:[/?#][^@]*)?")


def proxy_for(address: str, options: Mapping[str, Any]) -> str | None:
    """The proxy's host and port, without its user or password. `options` are the channel's."""
    if not options.get("grpc.enable_http_proxy", 1) or address.startswith(_LOCAL_SCHEMES):
        return None
    url = _PROXY_URL.fullmatch(str(options.get("grpc.http_proxy", _first_set(_PROXY_VARIABLES))))
    if url is None:  # gRPC ignores what it cannot parse, and any scheme but http
        return None
    host, exemptions = _host_of(address), _first_set(_EXEMPTION_VARIABLES).split(",")
    return None if any(_covers(entry.strip().lower(), host) for entry in exemptions) else url[1]


def advice(proxy: str) -> str:
    return (
        f"Calls go through the HTTP proxy {proxy}, from grpc_proxy, https_proxy, http_proxy or "
        "options=; to connect without it, add the server's host to no_proxy, "
        'or pass options={"grpc.enable_http_proxy": 0}'
    )


def _first_set(variables: tuple[str, ...]) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


def _host_of(address: str) -> str:
    if scheme := _SCHEME.match(address):
        address = address[scheme.end() :]
    if address.startswith("["):
        return address[1:].partition("]")[0].lower()
    return (address.partition(":")[0] if address.count(":") == 1 else address).lower()


def _covers(entry: str, host: str) -> bool:
    """An entry is a host, a domain or a network. gRPC knows no `*`, and no ports."""
    if "/" not in entry:
        return bool(entry) and f".{host}".endswith(f".{entry.removeprefix('.')}")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        return False
