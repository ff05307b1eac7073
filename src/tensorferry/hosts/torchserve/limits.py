"""How large a reply may be. One byte more, and TorchServe kills the worker.

The frontend does not tell its workers, so this reads the setting where the frontend did: from
the file on its command line, and from its environment. In any doubt, the default holds.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import psutil

from tensorferry.files.properties import read_properties
from tensorferry.hosts.exchange import USUAL_LIMIT_BYTES
from tensorferry.hosts.torchserve.frontend import process as frontend_process
from tensorferry.runner.request import Limit

_DEFAULT = 6_553_500
_CLOCK_SLACK_S = 2  # a process's start time is known only to about a second


class ServerLimits(NamedTuple):
    whole_reply: Limit
    # These bypass the frontend's limits, but must not exhaust its memory or the worker's.
    large_reply: Limit
    large_request: Limit


def server_limits() -> ServerLimits:
    settings, certain = _frontend_settings()

    def limit(name: str) -> Limit:
        from_file, from_environment = settings.get(name), os.environ.get(f"TS_{name.upper()}")
        if not certain:
            size = min(_DEFAULT, _size(from_file), _size(from_environment))
            return Limit(
                size,
                f"and this worker cannot tell that {name} is over {size:,}; set it in config."
                "properties, and start TorchServe anew with --ts-config config.properties --ncs",
            )
        overridden = (
            from_environment and settings.get("enable_envvars_config", "").lower() == "true"
        )
        size = _size(from_environment if overridden else from_file)
        return Limit(size, f"over the server's {name} of {size:,}; raise that in config.properties")

    def large(name: str) -> Limit:
        advice = (
            f"over the limit of {USUAL_LIMIT_BYTES:,}; set {name} above that in config.properties"
        )
        return max(limit(name), Limit(USUAL_LIMIT_BYTES, advice), key=lambda limit: limit.size)

    return ServerLimits(
        limit("max_response_size"), large("max_response_size"), large("max_request_size")
    )


def _frontend_settings() -> tuple[dict[str, str], bool]:
    """The settings, and whether they are surely the ones in force."""
    try:
        frontend = frontend_process()
        if frontend is None:  # loaded by a test, or from inside a sandbox
            return {"enable_envvars_config": "true"}, True
        path, certain = _settings_file(frontend)
        return read_properties(path) if path.exists() else {}, certain
    except (psutil.Error, OSError):
        return {}, False


def _size(setting: str | None) -> int:
    return int(setting) if setting and setting.isdecimal() else _DEFAULT


def _settings_file(frontend: psutil.Process) -> tuple[Path, bool]:
    """The frontend's settings file, and whether it surely says what the frontend read."""
    arguments = frontend.cmdline()
    named = os.environ.get("TS_CONFIG_FILE")
    if named is None and "-f" in arguments:
        named = arguments[arguments.index("-f") + 1]
    path = Path(frontend.cwd(), named or "config.properties")
    if named is None and "-ncs" not in arguments:
        return path, False  # a snapshot may have taken its place
    if not path.exists():
        return path, named is None
    return path, path.stat().st_ctime < frontend.create_time() + _CLOCK_SLACK_S
