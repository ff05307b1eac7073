"""The native server with its workers on GPUs, or on what stands in for one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml

import tensorferry
from benchmarks.archiver import archive
from tests.handler.gpu import late
from tests.handler.gpu.marks import gpu_or, on_gpu
from tests.paths import TEST_HANDLERS

STATUS = {"action": "status"}
WAYS = {
    "the caller's segment": {},
    "the worker's segment": {"shared_memory": False},
    "gRPC and the caller's segment": {"direct": False},
    "gRPC and the worker's segment": {"direct": False, "shared_memory": False},
}


def packed(folder, name, **config):
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    files = {"config_file": folder / "config.yaml", "extra_files": late.__file__}
    return archive(folder, name, TEST_HANDLERS / "on_device.py", **files)


@pytest.fixture(scope="module", params=gpu_or(True, False))
def server(request, tmp_path_factory):
    folder, pretends = tmp_path_factory.mktemp("store"), request.param
    config = {"pretends": True, "deviceType": "cpu"} if pretends else {}
    packed(folder, "m", batchSize=4, maxBatchDelay=20, **config)
    archive(folder, "plain", TEST_HANDLERS / "plain_on_device.py")
    with pytest.MonkeyPatch.context() as patch:
        if pretends:
            patch.setenv("CUDA_VISIBLE_DEVICES", "GPU-absent")
        with tensorferry.serve(folder, engine="native") as server:
            yield server


def filled(client, number):
    return client.predict("m", {"action": "fill", "x": torch.tensor([number])}).unique().tolist()


@pytest.mark.parametrize("way", WAYS)
def test_replies_go_straight_into_segments_and_do_not_cross(server, way):
    with server.client(**WAYS[way]) as client, ThreadPoolExecutor(4) as callers:
        before = client.predict("m", STATUS)["direct"]
        numbers = [*range(10)] * 4
        assert list(callers.map(lambda n: filled(client, n), numbers)) == [[n] for n in numbers]
        assert client.predict("m", STATUS)["direct"] >= before + 10


def test_a_worker_whose_device_has_failed_is_replaced(server):
    with server.client() as client, ThreadPoolExecutor(3) as callers:
        before = client.predict("m", STATUS)
        assert [filled(client, 1) for _ in range(4)] == [[1]] * 4  # its segment is pinned by now
        first, bad, last = (callers.submit(filled, client, n) for n in (2, 99, 3))
        with pytest.raises(tensorferry.InferenceError, match="device-side assert"):
            bad.result()
        assert [first.result(), last.result()] == [[2], [3]]
        after = client.predict("m", STATUS)
    assert after["pid"] != before["pid"]
    assert after["device"] == before["device"]


def test_so_is_that_of_any_other_handler(server):
    with server.client() as client:

        def pid_after(index):
            with pytest.raises(tensorferry.Error):
                client.predict("plain", fields={"data": index}, raw=True)
            return bytes(client.predict("plain", fields={"data": b"1"}, raw=True))

        assert pid_after(b"-1") == pid_after(b"-1") != pid_after(b"99")


@on_gpu
def test_each_model_gets_the_devices_that_it_asks_for(tmp_path):
    count = torch.cuda.device_count()
    name = f"GPU-{torch.cuda.get_device_properties(count - 1).uuid}"
    packed(tmp_path, "spread", minWorkers=count)
    packed(tmp_path, "numbered", deviceIds=[count - 1])
    packed(tmp_path, "named", deviceIds=[name])
    packed(tmp_path, "without", deviceType="cpu")
    with tensorferry.serve(tmp_path, engine="native") as server, server.client() as client:
        spread = server.status()["spread"]["versions"]["1.0"]["devices"]
        assert sorted(spread) == sorted(f"cuda:{number}" for number in range(count))
        for model in ("numbered", "named"):
            assert client.predict(model, STATUS)["device"] == f"cuda:{count - 1}"
        assert not client.predict("without", STATUS)["has_started_cuda"]


@on_gpu
def test_a_worker_that_forks_after_an_export_was_loaded_gets_a_named_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    model, x = torch.nn.Linear(3, 2), torch.rand(2, 3)
    tensorferry.pack(model, name="m", examples=[x], store=tmp_path)
    with (
        tensorferry.serve(tmp_path, engine="native", workers=2) as server,
        server.client() as client,
    ):
        assert set(server.status()["m"]["versions"]["1.0"]["devices"]) == {"cuda:0"}
        torch.testing.assert_close(client.predict("m", x), model(x).detach())
