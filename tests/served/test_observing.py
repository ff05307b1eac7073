"""Metrics, a call's timing, and tensorferry health."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry
from tests.served.helpers import counters, each_protocol, eventually, health


@pytest.mark.engines("native", "torchserve")
def test_prometheus_counts_our_errors_bytes_and_time(server, client, engine):
    client.predict("probe", ("status",))  # which waits for earlier calls
    if engine == "torchserve":
        time.sleep(3)  # for what they have yet to report
    before = counters(server, "probe")
    client.wait_ready("probe")
    client.predict("probe", ("sleep", 0.25))
    client.predict("probe", ("echo", torch.zeros(10**6, dtype=torch.uint8)))
    client.predict("probe", ("zeros", 5 * 10**6))
    for request in [("raise", "x"), ("refuse", "x"), ("refuse", "y")]:
        with pytest.raises(tensorferry.Error):
            client.predict("probe", request)

    # TorchServe gets the counters one by one, and either of these can be the last.
    assert eventually(lambda: (counters(server, "probe") - before)["batched_requests", "1"] == 6)
    assert eventually(lambda: (counters(server, "probe") - before)["errors", "InvalidInput"] == 2)
    added = counters(server, "probe") - before
    assert (added["requests", "answered"], added["requests", "failed"]) == (3, 3)
    assert (added["errors", "InferenceError"], added["errors", "InvalidInput"]) == (1, 2)
    assert 10**6 < added["bytes", "in"] < 10**6 + 5000
    assert 6 * 10**6 < added["bytes", "out"] < 6 * 10**6 + 5000
    assert added["seconds", "forward"] >= 0.25
    assert min(added["seconds", "decode"], added["seconds", "encode"]) > 0


@pytest.mark.engines("native", "torchserve")
def test_prometheus_counts_batch_sizes(server, client):
    before = counters(server, "joined")["batched_requests", "4"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client.predict, ["joined"] * 4, torch.rand(4, 1, 3)))
    assert eventually(lambda: counters(server, "joined")["batched_requests", "4"] == before + 4)


@each_protocol
@pytest.mark.parametrize("shared_memory", [False, None])
def test_one_calls_timing_on_every_path(server, direct, shared_memory):
    with server.client(direct=direct, shared_memory=shared_memory) as client:
        assert_each_size_is_timed(client, direct)


def assert_each_size_is_timed(client, direct):
    timing = {}
    for size in (10, 3_000_000, 3_000_000):
        result = client.predict("probe", ("fill", (0.05, 7, size)), timing=timing)
        assert timing["direct"] == direct
        assert torch.equal(result, torch.full((size,), 7, dtype=torch.uint8))
        assert list(timing)[:5] == ["decode", "forward", "encode", "transit", "total"]
        assert min(list(timing.values())[:5]) > 0
        assert timing["batch_size"] == 1
        assert 0.05 <= timing["forward"] < timing["total"]


@each_protocol
def test_another_handlers_timing_has_no_stages(client):
    timing = {"forward": 9.0}
    assert client.predict("decoding", 1, timing=timing)[0] == 1
    assert list(timing) == ["transit", "total", "retries", "direct", "shared_memory", "request_id"]


def test_health(server):
    assert health("probe", "--address", server.address) == (0, "probe is healthy\n")
    assert health("existing", "--address", server.address)[0] == 0
    status, said = health("posy", "--address", server.address)
    assert status == 1
    assert 'has no model "posy"' in said
