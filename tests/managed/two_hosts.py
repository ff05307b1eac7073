"""Run in an empty network namespace. It serves there, and is managed from a second one."""

import json
import subprocess
import sys
from pathlib import Path

import tensorferry
from benchmarks.certificates import tls_settings
from tests.namespaces import HOST, other_host

first, second, folder = map(Path, sys.argv[1:])
settings = tls_settings(folder, HOST)
settings |= {"management_address": f"https://{HOST}:8081", "enable_model_api": True}
with other_host() as there, tensorferry.serve(first, settings=settings, workers=(0, 1)) as server:
    key = folder / "management.key"
    key.write_text(json.loads(server.key_file.read_text())["management"]["key"])

    def run(*words):
        command = [*there.split(), sys.executable, "-m", "tensorferry", *words]
        command += ["--address", f"https://{HOST}:8081", "--key-file", key]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stdout + done.stderr

    trust = "--ca-file", folder / "ca.pem"
    said = {
        "untrusted": run("status"),
        "deploy": run("deploy", second, *trust),
        "status": run("status", *trust),
        "rollback": run("rollback", "probe", *trust),
    }
print(json.dumps(said))
