"""What `serve` tells the commands that manage its server, as a JSON file in its folder."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from tensorferry.client.loopback import own_network

_FILE = "server.json"


@dataclasses.dataclass
class ServerInfo:
    engine: str
    settings: dict[str, str]
    sizes: dict[str, int]  # the workers and the batch size, where the user has chosen them
    # Only for a server on Ray: the archives' paths by name and version, where "" is the default.
    on_ray: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    owner: int = dataclasses.field(default_factory=os.getpid)  # the process that started it
    network: int = dataclasses.field(default_factory=own_network)
    python: str = sys.prefix  # the environment that the workers run in
    started: float = dataclasses.field(default_factory=time.time)

    @classmethod
    def read(cls, folder: Path) -> ServerInfo:
        return cls(**json.loads((folder / _FILE).read_bytes()))

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(dataclasses.asdict(self)))
