"""mosec on bare bytes. With BENCH_MODEL set, it serves that model in batches."""

import os
from typing import Any

import mosec

from benchmarks.peers.servers import ramps


class Bytes(mosec.Worker):  # type: ignore[misc]
    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        return ramps.answer(data)


class Batched(Bytes):
    def __init__(self) -> None:
        from benchmarks.peers.servers.batches import Model  # only this worker needs torch

        super().__init__()
        self._model = Model()

    def forward(self, data: list[bytes]) -> list[bytes]:
        return self._model.on_bytes(data)


if __name__ == "__main__":
    server = mosec.Server()
    if "BENCH_MODEL" in os.environ:
        size = int(os.environ["BENCH_BATCH_SIZE"])
        wait = int(os.environ["BENCH_WAIT_MS"])
        server.append_worker(Batched, max_batch_size=size, max_wait_time=wait)
    else:
        server.append_worker(Bytes)
    server.run()
