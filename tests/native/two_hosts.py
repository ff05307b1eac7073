"""Run in an empty network namespace. It serves there, and calls from a second one over a veth."""

import json
import subprocess
import sys
from pathlib import Path

import tensorferry
from benchmarks.certificates import tls_settings
from tests.namespaces import HOST, other_host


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
    with other_host() as there:
        for command in [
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
