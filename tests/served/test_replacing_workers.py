"""`serve` replaces a worker that TorchServe has lost, and leaves all others alone."""

import contextlib
import json

import grpc
import psutil
import pytest

import tensorferry
from tensorferry.server.torchserve import lost_workers
from tensorferry.wire.encoder import Message
from tests.served.helpers import eventually, http, key_of, worker_pid

REPLACED = "so it is being replaced"


@pytest.fixture(scope="module")
def server(probe_archive):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lost_workers, "_POLL_S", 0.2)
        patch.setattr(lost_workers, "_GRACE_S", 1)
        with tensorferry.serve(probe_archive) as running:
            yield running


def manage(server, query="", method=None):
    url = f"{server._settings['management_address']}/models/probe{query}"
    return json.loads(http(url, key_of(server, "management"), method=method)[2])


def scale(server, count):
    manage(server, f"?min_worker={count}&synchronous=true", "PUT")


def live_pids(server):
    workers = manage(server)[0]["workers"]
    return [w["pid"] for w in workers if w["status"] == "READY" and psutil.pid_exists(w["pid"])]


def lose_a_worker(stock_call):
    """A unary call that gets intermediate replies."""
    lie = Message(("zeros", 9_000_000), {"accept": 2**30, "stream": True}).to_bytes()
    with contextlib.suppress(grpc.RpcError):
        stock_call("Predictions", "probe", data=lie)


def test_a_restart_and_a_scale_down_are_no_loss(server, client):
    scale(server, 2)
    scale(server, 1)
    with pytest.raises(tensorferry.Unavailable):
        client.predict("probe", ("die",))
    client.wait_ready("probe")
    assert eventually(lambda: not server._watch._suspects)
    assert REPLACED not in server.log()
    assert len(manage(server)[0]["workers"]) == 1


def test_the_only_worker_is_replaced_and_a_waiting_call_is_answered(server, client, stock_call):
    before = worker_pid(client)
    lose_a_worker(stock_call)
    assert server.client(timeout=60).predict("probe", ("status",))["pid"] != before
    assert REPLACED in server.log()
    assert len(manage(server)[0]["workers"]) == 1
    assert not psutil.pid_exists(before)


def test_a_healthy_worker_keeps_its_call(server, client, stock_call):
    scale(server, 2)
    first, second = live_pids(server)
    request = ("yield", [("status",), *[("sleep", 0.1)] * 600])
    streams = [client.stream("probe", request) for _ in range(2)]
    by_pid = {next(stream)["pid"]: stream for stream in streams}
    by_pid[first].close()
    stream = by_pid[second]  # on the worker that a scale-down would kill
    lose_a_worker(stock_call)
    assert eventually(lambda: len(set(live_pids(server)) - {first}) == 2)
    assert second in live_pids(server)
    assert next(stream) is None
    stream.close()

    # The lost one is still listed, and now all that is left.
    scale(server, 1)
    assert server.client(timeout=60).predict("probe", ("echo", 1)) == 1
    assert eventually(lambda: len(manage(server)[0]["workers"]) == 1)
