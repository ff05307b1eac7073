"""mosec on bare bytes. Four bytes ask for that many floats; anything else is echoed."""

import functools

import mosec
import numpy as np


@functools.cache
def ramp(count: int) -> bytes:
    return np.arange(count, dtype=np.float32).tobytes()


class Bytes(mosec.Worker):  # type: ignore[misc]
    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes) -> bytes:
        return ramp(int.from_bytes(data, "little")) if len(data) == 4 else data


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Bytes)
    server.run()
