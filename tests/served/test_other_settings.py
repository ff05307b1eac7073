"""Servers that are not set up as ours is."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry
from benchmarks.archiver import archive
from tensorferry.engines.archives import find_archives
from tensorferry.engines.launch import start
from tensorferry.engines.server import Options
from tensorferry.engines.settings import tuned
from tests.handler.asking import outcome
from tests.served.helpers import each_protocol, eventually, health, http

pytestmark = pytest.mark.engines("native", "torchserve")

DEFAULT_LIMIT = 6_553_500


@pytest.fixture(scope="module")
def server(probe_archive, engine):
    settings = {"max_request_size": None, "max_response_size": None}
    settings |= {"job_queue_size": 2, "enable_model_api": True}
    with pytest.MonkeyPatch.context() as patch:
        # The frontend ignores this without enable_envvars_config, and so must the handler.
        patch.setenv("TS_MAX_RESPONSE_SIZE", "99000000")
        running = tensorferry.serve(probe_archive, settings=settings, engine=engine)
    with running:
        yield running


def whole(stock_call, size):
    """The reply to a caller that knows nothing of chunks or shared memory."""
    request = tensorferry.encode(("zeros", size))
    return outcome(stock_call("Predictions", "probe", data=request).prediction)


def test_whole_replies_around_the_default_limit(stock_call, same_worker):
    largest = DEFAULT_LIMIT - 192
    for size in (5_800_000, largest):
        assert whole(stock_call, size).shape == (size,)
    for size in (largest + 1, 6_800_000):
        error = whole(stock_call, size)
        assert isinstance(error, tensorferry.TooLarge)
        assert "max_response_size of 6,553,500" in str(error)


def test_a_reply_that_passes_the_limit_only_as_json(server, token, same_worker):
    url, request = f"{server.http_address}/predictions/probe", ("fill", (0, 255, 2_000_000))
    assert http(url, token, tensorferry.encode(request))[0] == 200
    status, _, reply = http(url, token, tensorferry.encode(request), Accept="application/json")
    assert (status, b"takes 8,000,001 bytes" in reply) == (413, True)


def test_our_client_gets_replies_past_the_default_limit(wire, client, same_worker):
    for size in (6_800_000, 5_800_000, 100 * 2**20):
        for caller in (wire, client):
            assert caller.predict("probe", ("zeros", size)).shape == (size,)
    with pytest.raises(
        tensorferry.TooLarge,
        match=r"268,435,456; set max_response_size|max_response_size of 268,435,456",
    ):
        wire.predict("probe", ("zeros", 2**28))


@pytest.mark.engines("torchserve")
def test_a_request_over_the_default_limit_passes_only_through_shared_memory(
    wire, client, same_worker
):
    large = torch.rand(1_700_000)
    with pytest.raises(tensorferry.TooLarge, match=r"6,800,\d+ bytes.*max_request_size"):
        wire.predict("probe", ("echo", large))
    assert torch.equal(client.predict("probe", ("echo", large)), large)


@pytest.mark.engines("native")
@pytest.mark.parametrize("shared_memory", [None, False])
def test_a_request_over_the_default_limit_is_refused_on_the_direct_protocol(server, shared_memory):
    with server.client(shared_memory=shared_memory, retries=0) as client:
        with pytest.raises(tensorferry.TooLarge, match=r"6,800,\d+ bytes.*max_request_size"):
            client.predict("probe", ("echo", torch.rand(1_700_000)))
        assert client.predict("probe", ("echo", 1)) == 1


@each_protocol
def test_a_full_queue(client):
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(client.predict, "probe", ("sleep", 0.5)) for _ in range(8)]
    errors = [call.exception() for call in calls if call.exception()]
    assert 0 < len(errors) < 8
    assert all(type(e) is tensorferry.Unavailable and "queue is full" in str(e) for e in errors)


def test_a_default_client_and_health_wait_out_a_full_queue(server):
    with server.client() as client, ThreadPoolExecutor(1) as pool:
        requests = [("fill", (0.1, number, 1)) for number in range(24)]
        results = pool.submit(list, client.map("probe", requests, in_flight=24))
        assert health("probe", "--address", server.address, "--timeout", "30")[0] == 0
        assert results.result() == list(range(24))


def test_models_come_from_no_url_even_with_the_model_api_on(server, probe_archive):
    key = json.loads(server.key_file.read_text())["management"]["key"]
    refusal = {"native": b"no model from a URL", "torchserve": b"does not match any allowed URL"}
    for url in (f"{server.http_address}/m.mar", probe_archive.as_uri()):
        register = f"{server.management_address}/models?url={url}"
        assert refusal[server.engine] in http(register, key, method="POST")[2]


def test_a_limit_from_the_environment(probe_archive, monkeypatch, engine):
    monkeypatch.setenv("TS_MAX_RESPONSE_SIZE", "100000")
    with tensorferry.serve(
        probe_archive, settings={"enable_envvars_config": True}, engine=engine
    ) as server:
        key = json.loads(server.key_file.read_text())["inference"]["key"]
        request = tensorferry.encode(("zeros", 100_000))
        _, _, reply = http(f"{server.http_address}/predictions/probe", key, request)
        assert b"max_response_size of 100,000" in reply
        large = torch.rand(300_000)  # in chunks that keep under it
        assert torch.equal(
            server.client(shared_memory=False).predict("probe", ("echo", large)), large
        )


def test_a_small_jvm_starts_and_says_when_a_request_is_too_much(probe_archive):
    vmargs = f"{tuned()['vmargs']} -Xmx96m -XX:MaxDirectMemorySize=400m"
    with tensorferry.serve(
        probe_archive, engine="torchserve", settings={"vmargs": vmargs}
    ) as server:
        client = server.client(shared_memory=False)
        with pytest.raises(tensorferry.Unavailable, match="JVM is out of memory"):
            client.predict("probe", ("echo", torch.zeros(2**25)))
        assert client.predict("probe", ("zeros", 2**27)).shape == (2**27,)


@pytest.mark.engines("torchserve")
def test_settings_edited_under_a_running_server_are_not_trusted(server, client, stock_call):
    settings = server.key_file.with_name("config.properties")
    settings.write_text(settings.read_text() + "max_response_size=99000000\n")
    with pytest.raises(tensorferry.Unavailable):
        client.predict("probe", ("die",))
    client.wait_ready("probe")
    assert "cannot tell that max_response_size is over" in str(whole(stock_call, 6_800_000))


def test_on_torchserve_a_model_that_cannot_load_is_never_ready_and_the_log_says_why(tmp_path):
    (tmp_path / "broken.py").write_text("raise OSError('the weights are on fire')")
    archives = find_archives([archive(tmp_path, "broken", tmp_path / "broken.py")])
    with start(archives, Options(engine="torchserve", sizes={"workers": 1})) as server:
        assert eventually(lambda: "OSError: the weights are on fire" in server.log())
        with pytest.raises(tensorferry.Timeout, match="not ready within 2 s"):
            server.client().wait_ready("broken", timeout=2)
