"""The frontend's size limits. TorchServe kills a worker whose reply is over its limit.

If the frontend's settings are uncertain, we assume no more than TorchServe's default.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorferry.protocol.notices import USUAL_LIMIT_BYTES
from tensorferry.runner.request import Limit
from tensorferry.worker.torchserve.settings import FrontendSettings

_DEFAULT = 6_553_500


class ServerLimits(NamedTuple):
    whole_reply: Limit
    # Chunks and shared memory bypass the frontend's limits, but must not exhaust its memory or the
    # worker's.
    large_reply: Limit
    large_request: Limit


def server_limits(settings: FrontendSettings) -> ServerLimits:
    reply, request = (frontend_limit(settings, f"max_{n}_size") for n in ("response", "request"))
    return ServerLimits(
        reply, _large(reply, "max_response_size"), _large(request, "max_request_size")
    )


def frontend_limit(settings: FrontendSettings, name: str) -> Limit:
    if settings.are_certain:
        size = _size(settings.get(name))
        return Limit(size, f"over the server's {name} of {size:,}; raise that in config.properties")
    size = min(
        _DEFAULT, _size(settings.from_file.get(name)), _size(settings.from_environment(name))
    )
    return Limit(
        size,
        f"and this worker cannot tell that {name} is over {size:,}; set it in config.properties, "
        "and start TorchServe anew with --ts-config config.properties --ncs",
    )


def _large(limit: Limit, name: str) -> Limit:
    size = USUAL_LIMIT_BYTES
    usual = Limit(size, f"over the limit of {size:,}; set {name} above that in config.properties")
    return limit if limit.size >= size else usual


def _size(setting: str | None) -> int:
    return int(setting) if setting and setting.isdecimal() else _DEFAULT
