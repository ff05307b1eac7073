import contextlib
import time
import urllib.error
import urllib.request
from pathlib import Path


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


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def spied(client):
    """Notes each of the client's real RPCs in `client.rpcs`, as (name, bytes sent, bytes back)."""
    client.rpcs = []
    perform = client._perform

    def noting(rpc, *rest):
        response = perform(rpc, *rest)
        name = "StreamPredictions" if rpc.stream else "Predictions"
        client.rpcs.append((name, len(rpc.request), len(response)))
        return response

    client._perform = noting
    return client


def holdings(pid):
    """How many descriptors and mappings of our segments a process has."""
    mappings = Path(f"/proc/{pid}/maps").read_text().count("memfd:tensorferry")
    descriptors = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            descriptors += "memfd:tensorferry" in str(link.readlink())
    return descriptors, mappings
