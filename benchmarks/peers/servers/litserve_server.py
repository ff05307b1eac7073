"""LitServe on bare bytes. With BENCH_MODEL set, it serves that model in batches."""

import os
import sys
from typing import Annotated, Any

import litserve  # type: ignore[import-not-found]
from fastapi import Body, Response

from benchmarks.peers.servers import ramps


class Bytes(litserve.LitAPI):  # type: ignore[misc]
    def decode_request(self, request: Annotated[bytes, Body()]) -> bytes:
        return request

    def predict(self, x: Any) -> Any:
        return ramps.answer(x)

    def encode_response(self, output: bytes) -> Response:
        return Response(output)


class Batched(Bytes):
    def setup(self, device: str) -> None:
        from benchmarks.peers.servers.batches import Model  # only this worker needs torch

        self._model = Model()

    def predict(self, x: list[bytes]) -> list[bytes]:
        return self._model.on_bytes(x)


if __name__ == "__main__":
    api = Bytes(api_path="/inference")
    if "BENCH_MODEL" in os.environ:
        size = int(os.environ["BENCH_BATCH_SIZE"])
        wait = int(os.environ["BENCH_WAIT_MS"]) / 1000
        api = Batched(api_path="/inference", max_batch_size=size, batch_timeout=wait)
    # Its manual asks for fast_queue above 100 calls a second.
    server = litserve.LitServer(api, accelerator="cpu", devices=1, timeout=False, fast_queue=True)
    port = int(sys.argv[1])
    uvicorn = {"access_log": False, "timeout_keep_alive": 600}  # a caller waits out others' turns
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False, **uvicorn)
