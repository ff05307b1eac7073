import contextlib
import json
import os
import threading
import time
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pytest

from tests.served.helpers import eventually, http, key_of


class Call(NamedTuple):
    caller: str
    started: float
    ended: float
    result: Any  # or the exception


@contextlib.contextmanager
def steady_load(callers):
    """Runs each function over and over, in a thread of its own. Gives the list of calls so far."""
    calls, done = [], threading.Event()

    def repeat(name, call):
        while not done.wait(0.005):
            started = time.monotonic()
            try:
                result = call()
            except Exception as error:
                result = error
            calls.append(Call(name, started, time.monotonic(), result))

    threads = [threading.Thread(target=repeat, args=each) for each in callers.items()]
    for thread in threads:
        thread.start()
    try:
        await_each(callers, calls)
        yield calls
    finally:
        done.set()
        for thread in threads:
            thread.join()


def await_each(callers, calls):
    """Until every caller has made three new calls. Returns the span of time that took."""
    since = time.monotonic()

    def count(name):
        return sum(call.caller == name and call.started > since for call in list(calls))

    assert eventually(lambda: min(map(count, callers)) >= 3, 60)
    return since, time.monotonic()


def failures(calls):
    return [call for call in calls if isinstance(call.result, Exception)]


def over_http(server, model, body):
    url, text = f"{server.http_address}/predictions/{model}", json.dumps(body).encode()
    status, _, reply = http(url, key_of(server), text, "application/json")
    assert status == 200, reply
    return json.loads(reply)


def route(client, model="probe", **options):
    """Which worker and version answered, and whether the call went by the direct protocol."""
    answer = client.predict(model, ("status",), timing=(timing := {}), **options)
    return {**answer, "direct": bool(timing["direct"])}


def hold_worker(client, model, mark, go):
    """Makes the file `mark`, and then keeps a worker busy until the file `go` exists."""
    steps = [("go_alone", None), ("mark", (str(mark), 0, 0)), ("await_file", str(go)), "done"]
    return list(client.stream(model, ("yield", steps), timeout=120))[-1]


def manage(server, method, path, **parameters):
    """(status, document), from the management API over HTTP."""
    url = f"{server.management_address}{path}?{urllib.parse.urlencode(parameters)}"
    status, _, reply = http(url, key_of(server, "management"), method=method)
    return status, json.loads(reply)


def worker_pids(server):
    """The native server's workers are the processes that have forked from its zygote."""
    pids = set()
    for process in psutil.Process(server._process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.ppid() != server._process.pid:
                pids.add(process.pid)
    return pids


def facts(server, model="probe", version="1.0"):
    return server.status()[model]["versions"][version]


def queued(server, model="probe"):
    return manage(server, "GET", f"/models/{model}")[1][0]["jobQueueStatus"]["pendingRequests"]


def versions(server, model="probe"):
    return list(server.status()[model]["versions"])


@contextlib.contextmanager
def child_cgroup():
    """Gives the file of its limit. It is below this process's own, whose limits still hold."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    is_v1 = "memory" in paths
    own = f"memory{paths['memory']}" if is_v1 else paths.get("", "")
    group = Path(f"/sys/fs/cgroup/{own}/tensorferry-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("this user cannot make a cgroup")
    try:
        if not (limit := group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).exists():
            pytest.skip("a new cgroup has no memory controller here")
        yield limit
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
