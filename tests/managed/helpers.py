import contextlib
import json
import threading
import time
from typing import Any, NamedTuple

import psutil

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


def worker_pids(server):
    tree = psutil.Process(server._process.pid).children(recursive=True)
    pids = set()
    for process in tree:
        with contextlib.suppress(psutil.Error):
            if "model_service_worker" in " ".join(process.cmdline()):
                pids.add(process.pid)
    return pids


def versions(server, model="probe"):
    return list(server.status()[model]["versions"])
