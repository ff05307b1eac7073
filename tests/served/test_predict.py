import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from PIL import Image

import tensorferry
from demo.pose import network
from tests.served.helpers import each_protocol
from tests.values import assert_same, noise, values

IMAGE = torch.rand(1, 3, 320, 256, generator=torch.Generator().manual_seed(0))


@each_protocol
def test_a_model_gives_its_in_process_result(client):
    heatmaps = client.predict("pose", IMAGE)
    assert heatmaps.shape == (1, 17, 80, 64)
    assert_same(heatmaps, network()(IMAGE))


@each_protocol
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(value=values)
def test_any_value_goes_there_and_back(client, value):
    assert_same(client.predict("probe", ("echo", value)), value)


@each_protocol
def test_the_tuned_limits_hold_both_ways(client, same_worker):
    large = noise(torch.uint8, 40 * 2**20)
    assert torch.equal(client.predict("probe", ("echo", large)), large)
    with pytest.raises(tensorferry.TooLarge, match="max_response_size of 268,435,456"):
        client.predict("probe", ("zeros", 2**28))


@each_protocol
def test_version_outputs_and_device(client):
    for version in ("1.0", "2.0"):
        reply = client.predict("twice", ("status",), version=version, outputs=["version"])
        assert reply == {"version": version}
    assert client.predict("twice", ("status",))["version"] == "2.0"
    assert client.predict("probe", ("echo", {"a": [IMAGE]}), device="meta")["a"][0].is_meta


@each_protocol
def test_one_client_serves_many_threads(client):
    inputs = [noise(torch.float32, 1000 + i, seed=i) for i in range(400)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(lambda x: client.predict("probe", ("echo", x)), inputs)), inputs)


@each_protocol
def test_batch_mates_fail_alone(client):
    requests = [("status",), ("raise", "mine alone"), ("zeros", 2**40), ("echo", IMAGE)]
    with ThreadPoolExecutor(4) as pool:
        status, raised, large, echoed = [
            pool.submit(client.predict, "batched", r) for r in requests
        ]
    assert status.result()["batch"] == 4
    assert str(raised.exception()) == "ValueError: mine alone"
    assert isinstance(large.exception(), tensorferry.TooLarge)
    assert_same(echoed.result(), IMAGE)


def test_stock_safetensors_and_stock_stubs_are_a_client(stock_call):
    response = stock_call("Predictions", "pose", data=safetensors.torch.save({"tensor": IMAGE}))
    assert_same(safetensors.torch.load(response.prediction), {"tensor": network()(IMAGE)})
    assert response.ByteSize() <= 17 * 80 * 64 * 4 + 256


def test_stock_safetensors_cannot_take_an_error_for_success(stock_call):
    reply = stock_call("Predictions", "pose", image=b"x").prediction
    assert b"under the gRPC input key" in reply
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load(reply)


@pytest.mark.parametrize("decoy", [{}, {"explain": b"True"}, {"describe": b"True"}])
def test_a_streaming_call_is_answered_and_harmless(stock_call, same_worker, decoy):
    data = tensorferry.encode(("echo", 5))
    [response] = stock_call("StreamPredictions", "probe", data=data, **decoy)
    if decoy:
        assert f'got \\"{next(iter(decoy))}\\" beside it' in response.prediction.decode()
    else:
        assert tensorferry.decode(response.prediction) == 5


@each_protocol
def test_an_existing_handler_takes_its_own_fields_and_gives_tensors(client):
    jpeg = io.BytesIO()
    Image.fromarray(noise(torch.uint8, 320, 256, 3).numpy()).save(jpeg, "JPEG")
    pixels = torch.from_numpy(np.array(Image.open(jpeg))).permute(2, 0, 1)[None] / 255
    heatmaps = client.predict("existing", fields={"data": jpeg.getvalue(), "mode": "plain"})
    torch.testing.assert_close(heatmaps, network()(pixels)[0])
