"""The frontend's size limits. TorchServe kills a worker whose reply is over its limit.

The frontend does not tell its workers, so this reads its settings where it did: from the file on
its command line, and from its environment. If they are uncertain, we assume at most the default.
"""

from __future__ import annotations

import os
from pathlib import Path

import psutil

from tensorferry.files.properties import read_properties
from tensorferry.protocol.notices import USUAL_LIMIT_BYTES
from tensorferry.runner.request import Limit
from tensorferry.worker.batches import ServerLimits
from tensorferry.worker.torchserve import frontend

_DEFAULT = 6_553_500
_CLOCK_SLACK_S = 2  # a process's start time is known only to about a second


class FrontendSettings:
    def __init__(self) -> None:
        self.from_file: dict[str, str] = {}
        self.are_certain = True  # the frontend surely read this file, and it has not changed since
        self.folder = Path()  # the frontend's working folder
        try:
            if process := frontend.process():
                self._read(process)
            else:  # loaded by a test, or from inside a sandbox
                self.from_file = {"enable_envvars_config": "true"}
        except (psutil.Error, OSError):
            self.are_certain = False

    def get(self, name: str) -> str | None:
        """The setting's value, which may be wrong unless `are_certain` is true."""
        takes_environment = self.from_file.get("enable_envvars_config", "").lower() == "true"
        return (takes_environment and self.from_environment(name)) or self.from_file.get(name)

    @staticmethod
    def from_environment(name: str) -> str | None:
        return os.environ.get(f"TS_{name.upper()}")

    def _read(self, process: psutil.Process) -> None:
        arguments = process.cmdline()
        self.folder = Path(process.cwd())
        named = os.environ.get("TS_CONFIG_FILE")
        if named is None and "-f" in arguments:
            named = arguments[arguments.index("-f") + 1]
        path = self.folder / (named or "config.properties")
        if path.exists():
            self.from_file = read_properties(path)
            self.are_certain = path.stat().st_ctime < process.create_time() + _CLOCK_SLACK_S
        else:
            self.are_certain = named is None
        if named is None and "-ncs" not in arguments:
            self.are_certain = False  # a snapshot may have taken the file's place


def server_limits() -> ServerLimits:
    settings = FrontendSettings()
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
