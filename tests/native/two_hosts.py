"""Run in an empty network namespace. It serves there, and calls from a second one over a veth."""

import json
import subprocess
import sys
from pathlib import Path

import tensorferry
from benchmarks.certificates import tls_settings

HOST = "10.9.0.1"


def call(key_file, *authority):
    import torch  # here, as the serving side has no need of it

    trust = {"credentials": authority[0]} if authority else {}
    how = {"options": {"grpc.enable_http_proxy": 0}, "retries": 0, "timeout": 60, **trust}
    tensors, found = [torch.rand(size) for size in (4, 90_000, 2**22)] * 2, []
    for direct in (None, False):
        with tensorferry.Client(f"{HOST}:7070", key_file=key_file, direct=direct, **how) as client:
            echoes = [client.predict("probe", ("echo", x)) for x in tensors]
            echoes += client.stream("probe", ("yield", tensors))
            whole = len(echoes) == 12 and all(map(torch.equal, echoes, tensors * 2))
            found.append({"whole": whole, "direct": client.predict("probe", ("route",))["direct"]})
    print(json.dumps(found), flush=True)


def serve(security, archive, folder):
    settings = tls_settings(Path(folder), HOST) if security == "tls" else {}
    authority = [Path(folder, "ca.pem")] if settings else []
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
            f"{there} ip rule add priority 10 dport 7070 lookup main",
            f"{there} ip rule add priority 20 ipproto tcp blackhole",  # no other port is open
        ]:
            subprocess.check_call(command.split())
        # Shared memory would cross network namespaces, as it does not cross hosts.
        options = {"host": "0.0.0.0", "port": 7070, "shared_memory": False}
        with tensorferry.serve(archive, settings=settings, **options) as server:
            caller = [sys.executable, "-m", __spec__.name, "call", server.key_file, *authority]
            subprocess.check_call([*there.split(), *caller])


if sys.argv[1] == "call":
    call(*sys.argv[2:])
else:
    serve(*sys.argv[1:])
