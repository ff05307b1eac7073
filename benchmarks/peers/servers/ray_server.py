"""Bare Ray Serve, over HTTP. Four bytes ask for that many floats; anything else is echoed."""

import signal
import sys
from typing import Any

import numpy as np
import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response


class Ramp:
    def __init__(self) -> None:
        self._ramps: dict[bytes, bytes] = {}

    async def __call__(self, request: Request) -> Response:
        body = await request.body()
        if len(body) == 4 and body not in self._ramps:
            count = int.from_bytes(body, "little")
            self._ramps[body] = np.arange(count, dtype=np.float32).tobytes()
        return Response(self._ramps[body] if len(body) == 4 else body)


if __name__ == "__main__":
    ray.init("local", include_dashboard=False, _temp_dir=sys.argv[2])
    serve.start(http_options={"port": int(sys.argv[1])})
    quiet = {"enable_access_log": False}
    ramp: Any = serve.deployment(Ramp, max_ongoing_requests=100, logging_config=quiet)
    serve.run(ramp.bind())
    print("Ready", flush=True)
    signal.pause()
