"""Run in an empty network namespace. It serves there, and calls from a second one over a veth."""

import json
import subprocess
import sys
from pathlib import Path

import torch

import tensorferry
from benchmarks.certificates import tls_settings

HOST = "10.9.0.1"


def call(key_file, *authority):
    def connect(**options):
        trust = {"credentials": authority[0]} if authority else {}
        how = {"options": {"grpc.enable_http_proxy": 0}, "retries": 0, "timeout": 20}
        return tensorferry.Client(f"{HOST}:7070", key_file=key_file, **trust, **how, **options)

    tensors, required = [torch.rand(size) for size in (4, 90_000, 2**22)] * 3, None
    with connect() as client:
        whole = all(torch.equal(client.predict("probe", ("echo", x)), x) for x in tensors)
        direct = any(client.predict("probe", ("route",))["direct"] for _ in range(20))
    try:
        with connect(direct=True) as client:
            for _ in range(20):
                client.predict("probe", ("route",))
    except tensorferry.Unavailable as error:
        required = str(error)
    print(json.dumps({"whole": whole, "direct": direct, "required": required}), flush=True)


def serve(security, archive, folder):
    settings = tls_settings(Path(folder), HOST) if security == "tls" else {}
    authority = [Path(folder, "ca.pem")] if settings else []
    settings["grpc_inference_address"] = "0.0.0.0"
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
        # Shared memory would cross network namespaces, as it does not cross hosts.
        options = {"port": 7070, "direct_ports": "7100", "shared_memory": False}
        with tensorferry.serve(archive, settings=settings, **options) as server:
            caller = [sys.executable, "-m", __spec__.name, "call", server.key_file, *authority]
            subprocess.check_call([*there.split(), *caller])
            subprocess.check_call(["ip", "rule", "add", "sport", "7100", "blackhole"])
            subprocess.check_call([*there.split(), *caller])


if sys.argv[1] == "call":
    call(*sys.argv[2:])
else:
    serve(*sys.argv[1:])
