"""Streams whose readers pause or leave, which TorchServe does not tell the worker."""

import pytest

import tensorferry
from tensorferry.engines.settings import tuned
from tests.paths import ROOT
from tests.served.helpers import eventually, worker_pid

MIB = 2**20

pytestmark = pytest.mark.torchserve


@pytest.fixture(scope="module")
def small(probe_archive):
    vmargs = f"{tuned()['vmargs']} -XX:MaxRAM=2g"
    with tensorferry.serve(
        probe_archive, engine="torchserve", settings={"vmargs": vmargs}
    ) as running:
        yield running


def test_three_paused_readers_and_a_large_reply_cost_no_worker(small):
    clients = [small.client(retries=0, shared_memory=False) for _ in range(4)]
    before = worker_pid(clients[3])
    streams = [c.stream("probe", ("yield", [("zeros", MIB)] * 200)) for c in clients[:3]]
    for stream in streams:
        next(stream)
    assert clients[3].predict("probe", ("zeros", 250 * MIB)).shape == (250 * MIB,)
    for stream in streams:
        with pytest.raises(tensorferry.TooLarge, match=r"stream takes.*MaxDirectMemorySize"):
            list(stream)
    assert worker_pid(clients[3]) == before
    assert len(list(clients[0].stream("probe", ("yield", [("zeros", MIB)] * 64)))) == 64


def test_a_reply_that_the_jvm_could_not_hold_needs_shared_memory(probe_archive, monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:MaxDirectMemorySize=100m")
    with tensorferry.serve(probe_archive, engine="torchserve") as server:
        with pytest.raises(tensorferry.TooLarge, match=r"52,428,800.*MaxDirectMemorySize"):
            server.client(shared_memory=False).predict("probe", ("zeros", 60 * MIB))
        assert server.client().predict("probe", ("zeros", 60 * MIB)).shape == (60 * MIB,)


def test_an_abandoned_stream_ends_after_the_log_has_rotated(probe_archive, tmp_path):
    logging = tmp_path / "log4j2.xml"
    logging.write_text((ROOT / "log4j2.xml").read_text().replace("50 MB", "20 KB"))
    vmargs = tuned()["vmargs"].replace("=log4j2.xml", f"={logging}")
    with (
        tensorferry.serve(
            probe_archive, workers=2, engine="torchserve", settings={"vmargs": vmargs}
        ) as server,
        server.client() as client,
    ):
        stream = client.stream("probe", ("endless", 0.02))
        next(stream)
        for _ in range(30):  # the other worker logs each
            with pytest.raises(tensorferry.InferenceError):
                client.predict("probe", ("raise", "x" * 1500))
        assert eventually((server.key_file.parent / "logs" / "ts_log.1.log").exists)
        stream.close()
        assert eventually(lambda: len({worker_pid(client) for _ in range(4)}) == 2)
