"""status, the wait in a call's timing, and the histograms."""

import collections
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.archiver import archive
from tensorferry import InvalidInput
from tests.managed.helpers import hold_worker, over_http, queued, route
from tests.paths import TEST_HANDLERS
from tests.served.helpers import eventually, http


def histograms(server):
    """By (name, path, le), for probe 1.0."""
    text, found = http(f"{server.metrics_address}/metrics", "")[2].decode(), collections.Counter()
    for name, labels, value in re.findall(r"(?m)^tensorferry_(\w+_seconds_\w+){(.*)} (\S+)$", text):
        labels = dict(re.findall(r'(\w+)="([^"]*)"', labels))
        if (labels["ModelName"], labels.get("ModelVersion")) == ("probe", "1.0"):
            found[name, labels["Path"], labels.get("le")] = float(value)
    return found


@pytest.mark.parametrize("direct", [True, False])
def test_timing_tells_the_wait_for_a_busy_worker(server, client, tmp_path, direct):
    timing, mark, go = {}, tmp_path / "mark", tmp_path / "go"
    with server.client(direct=direct) as waiting, ThreadPoolExecutor(2) as pool:
        route(waiting)
        pool.submit(hold_worker, client, "probe", mark, go)
        assert eventually(mark.exists)
        call = pool.submit(waiting.predict, "probe", ("status",), timing=timing)
        assert eventually(lambda: queued(server) == 1)
        time.sleep(0.2)
        go.touch()
        call.result()
        assert 0.2 <= timing["queue"] <= timing["transit"]
        assert (timing["direct"], timing["batch_size"], timing["retries"]) == (direct, 1, 0)

        waiting.predict("probe", ("sleep", 0.3), timing=timing)
        assert timing["queue"] < timing["forward"] / 2


def test_timing_tells_the_batch_and_status_the_load(server, client, tmp_path):
    (config := tmp_path / "config.yaml").write_text("batchSize: 4\nmaxBatchDelay: 2000\n")
    server.deploy(archive(tmp_path, "joined", TEST_HANDLERS / "joined.py", config_file=config))

    def call(x):
        client.predict("joined", x, timing=(timing := {}))
        return timing["batch_size"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, torch.rand(4, 1, 3))) == [4] * 4
    assert eventually(lambda: server.status()["joined"]["versions"]["1.0"]["recent"]["calls"] == 4)
    model = json.loads(json.dumps(server.status()))["joined"]
    facts = model["versions"][model["default"]]
    assert facts["archive"] == str(tmp_path / "joined-1.0.mar")
    assert (facts["batch_size"], facts["max_batch_delay_ms"]) == (4, 2000)
    assert (facts["shares_passes"], facts["direct"], facts["queued"]) == (True, True, 0)
    assert (facts["recent"]["mean_batch_size"], facts["recent"]["errors"]) == (4, 0)
    assert 0 < facts["recent"]["p50_ms"] <= facts["recent"]["p99_ms"]
    assert facts["memory_bytes"] > 50 * 2**20
    server.remove("joined")


def test_status_answers_while_the_only_worker_is_busy(server, client, tmp_path):
    with server.client(direct=False) as wire, ThreadPoolExecutor(3) as pool:
        request = "await_file", str(tmp_path / "go")
        calls = [pool.submit(each.predict, "probe", request) for each in (client, client, wire)]
        seen = eventually(lambda: server.status()["probe"]["versions"]["1.0"]["queued"] == 2)
        (tmp_path / "go").touch()
        assert seen
        assert [call.result() for call in calls] == [None] * 3


def test_histograms_count_every_path(server, client):
    before = histograms(server)
    with server.client(direct=False) as wire:
        wire.predict("probe", ("sleep", 0.21))
        with pytest.raises(InvalidInput):
            wire.predict("probe", ("refuse", "no"))
        list(wire.stream("probe", ("yield", [1, 2])))
    over_http(server, "probe", {"action": "route"})
    route(client)

    paths = ("direct", "grpc", "stream", "http")
    added = histograms(server) - before
    assert [added["request_seconds_count", path, None] for path in paths] == [1, 2, 1, 1]
    for path in paths:
        count = added["request_seconds_count", path, None]
        assert added["request_seconds_bucket", path, "+Inf"] == count
        assert added["queue_seconds_count", path, None] == count
    assert added["request_seconds_sum", "grpc", None] >= 0.21
    assert (
        added["request_seconds_bucket", "grpc", "0.2"]
        < added["request_seconds_count", "grpc", None]
    )
