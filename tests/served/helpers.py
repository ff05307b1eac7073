import collections
import contextlib
import json
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tensorferry import Error
from tensorferry.client.call import Call

# Runs a test by gRPC, and on the native server by the direct protocol too.
each_protocol = pytest.mark.parametrize(
    "direct",
    [
        pytest.param(True, id="direct", marks=pytest.mark.engines("native")),
        pytest.param(False, id="grpc"),
    ],
)

_RESET_SIGNALS = """
import os, signal, sys
numbers = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
for number in numbers:
    signal.signal(number, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
os.execvp(sys.argv[1], sys.argv[1:])
"""
# A prefix for a command that gets a signal, as nohup and background jobs pass on ignored ones.
# Not preexec_fn: that restarts gRPC's threads in the child, which then sometimes aborts.
WITH_DEFAULT_SIGNALS = [sys.executable, "-c", _RESET_SIGNALS]


def http(url, token, body=None, content_type="application/octet-stream", method=None, **headers):
    """(status, headers, body)"""
    headers |= {"Authorization": f"Bearer {token}", "Content-Type": content_type}
    request = urllib.request.Request(url, body, headers, method=method)
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, None, 30)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.headers, reply.read()


def curl(server, model, *arguments):
    """(status, content type, body), from the real curl."""
    command = ["curl", "--disable", "--silent", "--noproxy", "*", "--max-time", "30", *arguments]
    command += ["-H", f"Authorization: Bearer {key_of(server)}"]
    command += ["--write-out", "%{stderr}%{http_code} %{content_type}"]
    url = f"{server.http_address}/predictions/{model}"
    run = subprocess.run([*command, url], capture_output=True, check=True)
    status, _, content_type = run.stderr.decode().partition(" ")
    return int(status), content_type, run.stdout


def connect(http_address):
    url = urllib.parse.urlsplit(http_address)
    return socket.create_connection((url.hostname, url.port), 30)


def post_bytes(path, token, body, *headers):
    """An HTTP request, for a test that has to hold the socket itself."""
    lines = [f"POST /{path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {token}"]
    lines += [f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def queued(server, model):
    url = f"{server.management_address}/models/{model}"
    [described] = json.loads(http(url, key_of(server, "management"))[2])
    return described["jobQueueStatus"]["pendingRequests"]


@contextlib.contextmanager
def busy(client, folder):
    """Keeps the probe's only worker in a call."""
    values = client.stream(
        "probe", ("yield", [("go_alone", None), ("await_file", str(folder / "go"))])
    )
    next(values)
    try:
        yield
    finally:
        (folder / "go").touch()
    assert list(values) == [None]


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result


def log_so_far(server, model="missing"):
    """The log lags behind the replies, so fail one more call and wait for its line.

    TorchServe logs only a handler's failure, so there `model` has to be a probe.
    """
    with server.client() as client, pytest.raises(Error) as caught:
        client.predict(model, ("raise", "a mark in the log"))
    assert eventually(lambda: caught.value.request_id in server.log())
    return server.log()


def spied(client):
    """Notes each of the client's real RPCs in `client.rpcs`, as (name, bytes sent, bytes back).

    It sees only gRPC, so on the native server the client needs direct=False.
    """
    client.rpcs = []
    transport = client._channels
    call, stream = transport.call, transport.stream

    async def noted_call(target, request, **how):
        client.rpcs.append(["Predictions", len(request), None])
        note, response = client.rpcs[-1], await call(target, request, **how)
        note[2] = len(response)
        return response

    def noted_stream(target, request, patience, **how):
        client.rpcs.append(["StreamPredictions", len(request), None])
        return stream(target, request, patience, **how)

    transport.call, transport.stream = noted_call, noted_stream
    return client


def route_of(client, model):
    return client._replicas._all[0].grpc.route(Call(model, None, None))


def key_of(server, kind="inference"):
    return json.loads(server.key_file.read_text())[kind]["key"]


def worker_pid(client, model="probe"):
    return client.predict(model, ("status",))["pid"]


def health(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tensorferry", "health", *arguments]
    run = subprocess.run(command, capture_output=True, text=True)
    imports, said = (
        re.findall(r"\| +(\S+)\n", run.stderr),
        re.sub("import time.*\n", "", run.stderr),
    )
    assert "click" in imports
    assert not {"torch", "numpy"} & set(imports)
    return run.returncode, run.stdout + said


def samples(server, name):
    """Prometheus's samples whose name matches this pattern."""
    text = http(f"{server.metrics_address}/metrics", "")[2].decode()
    # Without their types, as the parser would add _total to the names of TorchServe's counters.
    families = text_string_to_metric_families(re.sub("(?m)^#.*", "", text))
    return [each for family in families for each in family.samples if re.fullmatch(name, each.name)]


def counters(server, model):
    """Each of our counters for a model, by its short name and the value of its own label."""
    found = collections.Counter()
    for sample in samples(server, r"tensorferry_\w+_total"):
        labels = dict(sample.labels)
        if labels.pop("ModelName") == model:
            common = ("Level", "Hostname", "ModelVersion")
            [value] = [text for label, text in labels.items() if label not in common]
            found[sample.name.removeprefix("tensorferry_").removesuffix("_total"), value] += (
                sample.value
            )
    return found


def holdings(pid):
    """How many descriptors and mappings of our segments a process has."""
    mappings = Path(f"/proc/{pid}/maps").read_text().count("memfd:tensorferry")
    descriptors = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            descriptors += "memfd:tensorferry" in str(link.readlink())
    return descriptors, mappings
