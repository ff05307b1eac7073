"""The soak's two replicas, and what is done to them."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path

import psutil

import tensorferry
from benchmarks.archiver import archive
from benchmarks.timing import DIRECT_PORTS
from tensorferry.server.archives import find_archives
from tensorferry.server.launch import overrides
from tensorferry.server.settings import tuned
from tensorferry.server.torchserve.server import TorchServeServer

_HANDLER = Path(__file__).parents[1] / "handlers" / "soak.py"
# Left alone, the JVM grows its heap at will up to a quarter of the machine, which hides a leak.
_HEAP = "-Xms512m -Xmx512m -XX:+AlwaysPreTouch -XX:MaxDirectMemorySize=512m"


class Fleet:
    """The first replica's frontend and one of its workers live throughout, to be measured."""

    def __init__(self, folder: Path) -> None:
        (folder / "config.yaml").write_text("batchSize: 4\nmaxBatchDelay: 1\n")
        self._archive = archive(folder, "soak", _HANDLER, config_file=folder / "config.yaml")
        self._keys: dict[str, str] = {}
        self._servers = [self._start(None), self._start(None)]
        self.addresses = [server.address for server in self._servers]
        frontend = self._frontend(0)
        self._survivor = frontend.children()[0]
        self.watched = {"caller": psutil.Process(), "frontend": frontend, "worker": self._survivor}

    def key_for(self, address: str) -> str:
        return self._keys[address]

    def kill_worker(self, replica: int) -> bool:
        for worker in self._frontend(replica).children():
            with contextlib.suppress(psutil.Error):
                if worker != self._survivor:
                    worker.kill()
                    return True
        return False

    def replace_second_replica(self) -> None:
        """Kill it outright, and start another at its address, with other keys."""
        self._servers[1]._process.stop(drain=False)
        self._servers[1].stop()
        self._servers[1] = self._start(int(self.addresses[1].rpartition(":")[2]))

    def close(self) -> None:
        for server in self._servers:
            server.stop()

    def _start(self, port: int | None) -> tensorferry.Server:
        settings = {"vmargs": f"{tuned()['vmargs']} {_HEAP}"}
        server = TorchServeServer(
            find_archives([self._archive]),
            overrides(port, settings),
            sizes={"workers": 2},
            direct_ports=DIRECT_PORTS,
        )
        # Callers reach it as soon as it listens, so they need its key before it is ready.
        for _ in range(3000):
            if server.key_file.exists() and server.key_file.read_bytes().rstrip().endswith(b"}"):
                break
            time.sleep(0.01)
        self._keys[server.address] = json.loads(server.key_file.read_bytes())["inference"]["key"]
        server._await_models(120)
        return server

    def _frontend(self, replica: int) -> psutil.Process:
        tree = psutil.Process(self._servers[replica]._process.pid).children(recursive=True)
        return next(process for process in tree if process.name() == "java")
