"""Plain `torchserve --start`, with nothing of `tensorferry serve` around it."""

import contextlib
import os
import socket
import sys

from tensorferry.engines import settings, tree
from tests.served.helpers import eventually


@contextlib.contextmanager
def stock_server(*archives):
    """Yields the gRPC address, and the folder in which the server was started."""
    folder = tree.new_folder(80)
    chosen = settings.resolve({}, usual_ports=False)
    settings.write(chosen, folder)
    command = [sys.executable, "-m", "ts.model_server", "--start", "--foreground", "--ncs"]
    command += ["--ts-config", "config.properties", "--model-store", str(archives[0].parent)]
    command += ["--models", *(archive.name for archive in archives)]
    process = tree.ProcessTree(command, folder, dict(os.environ))
    try:
        assert eventually(lambda: is_open(settings.endpoint(chosen, settings.GRPC_PORT)), 120)
        yield settings.grpc_address(chosen), folder
    finally:
        process.stop()


def is_open(endpoint):
    with socket.socket() as connection:
        return connection.connect_ex(endpoint) == 0
