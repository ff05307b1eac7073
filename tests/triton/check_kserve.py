"""`make check-kserve` runs this, as KServe's client needs an environment of its own."""

import subprocess
from pathlib import Path

from tests.triton.helpers import KEY


def test_kserves_clients(server):
    program = Path(__file__).with_name("kserve_client.py")
    command = ["build/kserve/bin/python", program, server.address, server.http_address, KEY]
    subprocess.run(command, check=True, timeout=300)
