"""The settings of this worker's frontend.

The frontend does not tell its workers, so this reads them where the frontend did: from the file on
its command line, and from its environment.
"""

from __future__ import annotations

import os
from pathlib import Path

import psutil

from tensorferry.files.properties import read_properties
from tensorferry.worker.torchserve import frontend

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
        arguments, self.folder = process.cmdline(), Path(process.cwd())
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
