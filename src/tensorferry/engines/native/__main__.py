"""The front's process, which `serve` starts in the server's folder. SIGTERM drains and ends it."""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import signal
import sys
from pathlib import Path

import uvloop

from tensorferry.engines.native.reporting import log
from tensorferry.engines.native.zygote import Zygote
from tensorferry.errors import Error
from tensorferry.wire.memory import keep_freed_memory


async def _run(grace: float) -> int:
    zygote = Zygote()
    zygote.start()  # first, so that it imports torch while this process imports the rest
    from tensorferry.engines.native import config as native
    from tensorferry.engines.native.models import Models
    from tensorferry.engines.native.reporting import reports
    from tensorferry.engines.native.server import Front
    from tensorferry.front.keys import Keys

    stop = asyncio.get_running_loop().create_future()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.cancel)
    try:
        config = pickle.loads(Path(native.CONFIG_FILE).read_bytes())  # from a private folder
        reports.start()
        keys = Keys(config.key_file, config.key_lifetime, config.key)
        front = Front(Models(config, zygote), keys)
        serving = asyncio.ensure_future(front.serve())
        await asyncio.wait([serving, stop], return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
    except Error as error:
        Path(native.ERROR_FILE).write_text(str(error), "utf-8", "backslashreplace")
        return 1
    await front.drain(grace)
    reports.stop()
    return 0


def main() -> None:
    code = 1
    keep_freed_memory(in_one_heap=True)  # before any thread starts
    with log.to_stdout(sys.argv[2]):
        try:
            code = uvloop.new_event_loop().run_until_complete(_run(float(sys.argv[1])))
        except Exception:
            logging.exception("the server has failed")
    os._exit(code)  # the workers end with this process, and gRPC's threads are slow to


if __name__ == "__main__":
    main()
