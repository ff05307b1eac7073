"""Large replies. TorchServe gets them in chunks, and its worker keeps an unexpected one."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry
from tensorferry.client.grpc import route
from tensorferry.wire.encoder import Message
from tests.served.helpers import each_protocol, http, route_of
from tests.values import ALL_DTYPES, assert_same, noise

pytestmark = pytest.mark.engines("native", "torchserve")

MIB = 2**20


@pytest.fixture(params=[False, True], ids=["wire", "shared"])
def caller(request, server, direct):
    with server.client(direct=direct, shared_memory=request.param, retries=0) as connected:
        yield connected


def names(client):
    made, client.rpcs[:] = [name for name, *_ in client.rpcs], []
    return made


@pytest.mark.engines("torchserve")
def test_large_replies_stream_and_small_calls_stay_on_predictions(wire, same_worker):
    large = noise(torch.float32, MIB)
    assert wire.predict("probe", ("echo", 1)) == 1
    assert names(wire) == ["Predictions"]
    assert_same(wire.predict("probe", ("echo", large)), large)
    assert names(wire) == ["Predictions", "StreamPredictions"]
    assert_same(wire.predict("probe", ("echo", large)), large)
    assert wire.predict("probe", ("echo", 2)) == 2
    assert names(wire) == ["StreamPredictions", "Predictions"]


@each_protocol
def test_an_unexpected_large_reply_does_not_run_the_model_again(caller):
    counts = [caller.predict("probe", ("count", size))[0] for size in (1, 3 * MIB, 9 * MIB, 1)]
    assert counts == list(range(counts[0], counts[0] + 4))


@each_protocol
def test_a_large_request_with_an_unexpected_large_reply_runs_once(caller, tmp_path):
    marks, padding = tmp_path / "marks", bytes(MIB)
    for size in (1, 1, 3 * MIB, 9 * MIB):
        request = ("yield", [("keep", padding), ("mark", (str(marks), 0, size)), ("keep", None)])
        assert len(caller.predict("probe", request)[1]) == size
    assert marks.read_text() == "xxxx"


@each_protocol
def test_any_large_value_arrives_whole_aligned_and_writable(caller):
    many = [noise(dtype, 300, 301).T for dtype in ALL_DTYPES]
    few = {"text": "é" * MIB, "empty": torch.ones(0), "odd": noise(torch.uint8, 2 * MIB + 1)}
    edges = [noise(torch.uint8, size) for size in (MIB + 3904, MIB + 3905, 3 * (2**19 - 256) - 320)]
    for value in [many, few, *edges] * 2:
        assert_same(caller.predict("probe", ("echo", value)), value)
    small, large = caller.predict("probe", ("echo", [torch.ones(3), torch.ones(MIB).double()]))
    assert large.add_(1).data_ptr() % 64 == 0
    assert small.resize_(99).shape == (99,)  # its own memory, so it does not keep the large one's


@pytest.mark.engines("torchserve")
def test_a_stream_carries_errors_and_small_replies_too(wire):
    for _ in range(2):
        wire.predict("probe", ("zeros", 2 * MIB))
    with pytest.raises(tensorferry.InvalidInput, match="no luck"):
        wire.predict("probe", ("refuse", "no luck"))
    assert wire.predict("probe", ("echo", 1)) == 1
    assert names(wire)[-1] == "StreamPredictions"


@pytest.mark.engines("torchserve")
def test_a_batch_of_streams_unary_calls_and_http(server, wire, shared, token):
    tensors = [noise(torch.uint8, 3 * MIB, seed=seed) for seed in range(4)]
    url = f"{server.http_address}/predictions/batched"
    asks_for_chunks = Message(("echo", tensors[3]), {"accept": 2**30, "stream": True}).to_bytes()
    before = wire.predict("batched", ("echo", tensors[0])), wire.predict("batched", ("status",))
    names(wire)
    with ThreadPoolExecutor(4) as pool:
        status = pool.submit(wire.predict, "batched", ("status",))
        time.sleep(0.2)  # so that the unary call leads the batch
        streams = [pool.submit(wire.predict, "batched", ("echo", x)) for x in tensors[1:3]]
        over_http = pool.submit(http, url, token, asks_for_chunks)
    assert (status.result()["batch"], status.result()["pid"]) == (4, before[1]["pid"])
    assert_same([stream.result() for stream in streams], tensors[1:3])
    assert_same(tensorferry.decode(over_http.result()[2]), tensors[3])
    assert names(wire).count("StreamPredictions") == 2


def test_a_handler_that_only_encodes_is_never_streamed_from_or_asked_anything(wire, by_grpc):
    large = noise(torch.uint8, 5 * MIB)
    replies = [caller.predict("decoding", large) for caller in (wire, by_grpc) * 3]
    _, pid, first = replies[0]
    assert_same(replies, [(large, pid, first + count) for count in range(6)])
    assert names(wire) + names(by_grpc) == ["Predictions"] * 6


@pytest.mark.engines("torchserve")
def test_old_knowledge_of_a_handler_is_checked_before_streaming(wire, monkeypatch):
    large = noise(torch.uint8, 2 * MIB)
    wire.predict("probe", ("echo", large))
    vars(route_of(wire, "decoding")).update(vars(route_of(wire, "probe")))  # as if replaced
    monkeypatch.setattr(route, "_TRUST_S", 0)
    names(wire)
    assert_same(wire.predict("decoding", ("echo", large))[0], ("echo", large))
    assert names(wire) == ["Predictions", "Predictions"]


@pytest.mark.engines("torchserve")
def test_a_stream_that_breaks_off_is_an_error(wire):
    wire.predict("probe", ("zeros", 8 * MIB))
    with pytest.raises(tensorferry.Unavailable, match="died during the call"):
        wire.predict("probe", ("die_midstream", 8 * MIB))
    wire.wait_ready("probe")


@each_protocol
def test_a_caller_that_leaves_midstream_costs_no_worker(server, same_worker, direct):
    with server.client(direct=direct, shared_memory=False, retries=0) as client:
        timeouts = 0
        for seconds in (0.002, 0.01, 0.03, 0.05):  # a fast machine may need less than the last
            client.predict("probe", ("zeros", 200 * MIB))
            try:
                client.predict("probe", ("zeros", 200 * MIB), timeout=seconds)
            except tensorferry.Timeout:
                timeouts += 1
    assert timeouts


@pytest.mark.parametrize("shared_memory", [False, None])
@each_protocol
def test_the_client_limits_what_it_allocates(server, same_worker, shared_memory, direct):
    with server.client(
        max_reply_bytes=2 * MIB, shared_memory=shared_memory, direct=direct
    ) as client:
        assert client.predict("probe", ("zeros", 2 * MIB - 192)).numel() == 2 * MIB - 192
        with pytest.raises(tensorferry.TooLarge, match="max_reply_bytes of 2,097,152"):
            client.predict("probe", ("zeros", 2 * MIB - 191))
        with pytest.raises(tensorferry.TooLarge, match="max_reply_bytes"):
            client.predict("decoding", torch.zeros(MIB))


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize(
    "direct",
    [
        pytest.param(True, id="direct", marks=pytest.mark.engines("native")),
        pytest.param(False, id="grpc", marks=pytest.mark.engines("torchserve")),
    ],
)
def test_a_large_reply_costs_the_client_little_more_than_its_size(server, shared_memory, direct):
    script = f"""
import pathlib, re, tensorferry
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
client = tensorferry.Client({server.address!r}, shared_memory={shared_memory}, direct={direct})
client.predict("probe", ("zeros", 1)).max()
before = peak()
for _ in range(3):
    client.predict("probe", ("zeros", 2**27)).max()
print((peak() - before) / 2**17)
"""
    assert 0.95 < float(subprocess.check_output([sys.executable, "-c", script])) <= 1.25
