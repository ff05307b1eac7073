"""A running TorchServe as a Python object."""

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tensorferry.client.blocking import Client
from tensorferry.server import settings as server_settings
from tensorferry.server.process import TorchServeProcess, new_folder


class Server:
    """TorchServe on free loopback ports, with the tuned settings under `settings`."""

    def __init__(
        self, *archives: str | os.PathLike[str], settings: Mapping[str, object] | None = None
    ) -> None:
        self.settings = server_settings.resolve(
            {**(settings or {}), "load_models": "all"}, usual_ports=False
        )
        folder = new_folder()
        (folder / "store").mkdir()
        for number, archive in enumerate(archives):
            (folder / "store" / f"{number}.mar").symlink_to(Path(archive).resolve())
        server_settings.write(self.settings, folder)
        self._process = TorchServeProcess(folder, {}, None)
        self._finalizer = weakref.finalize(self, self._process.stop)
        self.address = f"127.0.0.1:{self.settings[server_settings.GRPC_PORT]}"
        self.http_address = self.settings[server_settings.HTTP_ADDRESS]
        self.key_file = folder / "key_file.json"

    def client(self, **options: Any) -> Client:
        return Client(self.address, key_file=self.key_file, **options)

    def log(self) -> str:
        return "\n".join(self._process.lines.copy())

    def stop(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
