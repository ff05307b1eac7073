"""A model that was packed with a CSV example, called in each way that can name its columns."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from click.testing import CliRunner
from tritonclient.utils import InferenceServerException

from tensorferry.cli import main
from tests.served.helpers import curl, key_of

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")

AS_JSON = "-H", "Content-Type: application/json", "-d"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Path("swapped.csv").write_text("area,rooms\n2.5,1.5\n")
    Path("other.csv").write_text("age,rooms\n2.5,1.5\n")


def command(server, *words):
    connection = "--address", server.address, "--key-file", str(server.key_file)
    return CliRunner().invoke(main, [*words, *connection], catch_exceptions=False)


def test_the_signature_has_the_names(client):
    assert client.signature("price").inputs["input"].columns == ("rooms", "area")


@pytest.mark.parametrize("prefix", ["", "input="])
def test_predict(server, prefix):
    assert "[251.5]" in command(server, "predict", "price", f"{prefix}swapped.csv").stdout
    assert 'surplus "age"' in command(server, "predict", "price", f"{prefix}other.csv").stderr


def test_bench(server):
    assert 'surplus "age"' in command(server, "bench", "price", "other.csv").stderr


@pytest.mark.parametrize(
    "words", ["-H Content-Type:text/csv --data-binary @{}", "-T {}", "-F input=@{}", "-F data=@{}"]
)
def test_curl(server, words):
    assert json.loads(curl(server, "price", *words.format("swapped.csv").split())[2]) == [[251.5]]
    status, _, reply = curl(server, "price", *words.format("other.csv").split())
    assert (status, 'surplus "age"' in json.loads(reply)["error"]) == (400, True)


@pytest.mark.parametrize(
    "words",
    [
        [*AS_JSON, '[{"area": 2.5, "rooms": 1.5}]'],
        [*AS_JSON, '{"area": 2.5, "rooms": 1.5}'],
        ["-F", "area=2.5", "-F", "rooms=1.5"],
    ],
)
def test_records_are_not_read_by_position(server, words):
    assert curl(server, "price", *words)[0] == 400


def test_an_integer_that_would_change(server):
    status, _, reply = curl(server, "price", *AS_JSON, "[[16777217, 0]]")
    assert (status, b"write 16777217.0 to allow rounding" in reply) == (400, True)
    assert json.loads(curl(server, "price", *AS_JSON, "[[16777217.0, 0]]")[2]) == [[16777216]]


def test_tritons_client_with_parameters(server):
    url = f"{server.http_address.removeprefix('http://')}/predictions/price/1.0"
    auth = {"Authorization": f"Bearer {key_of(server)}"}
    x = triton.InferInput("input", [1, 2], "FP32").set_data_from_numpy(np.ones((1, 2), np.float32))
    with triton.InferenceServerClient(url) as client:
        hinted = client.infer("price", [x], headers=auth, priority=1, timeout=10**7)
        assert hinted.as_numpy("tensor").tolist() == [[101]]
        with pytest.raises(InferenceServerException, match=r'custom parameters \("n"\)'):
            client.infer("price", [x], headers=auth, parameters={"n": 3})
