"""Run in an empty network namespace. It serves there, and is managed from a second one."""

import json
import subprocess
import sys
from pathlib import Path

import tensorferry
from benchmarks.certificates import tls_settings

HOST = "10.9.0.1"

first, second, folder = map(Path, sys.argv[1:])
settings = tls_settings(folder, HOST)
settings |= {"management_address": f"https://{HOST}:8081", "enable_model_api": True}
holder = ["unshare", "--net", "sh", "-c", "echo; read _"]
with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
    other.stdout.readline()
    there = f"nsenter --target {other.pid} --net"
    for command in [
        "ip link set lo up",
        f"ip link add near type veth peer name far netns {other.pid}",
        f"ip address add {HOST}/24 dev near",
        "ip link set near up",
        f"{there} ip address add 10.9.0.2/24 dev far",
        f"{there} ip link set far up",
    ]:
        subprocess.check_call(command.split())
    with tensorferry.serve(first, settings=settings, workers=(0, 1)) as server:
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
