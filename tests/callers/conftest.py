"""What a person or a tool reads from a native server: its metrics, its API and its answers."""

import signal
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from benchmarks.archiver import archive
from tensorferry import pack, serve
from tensorferry.cli import main
from tests.paths import PROBE, TEST_HANDLERS

HERE = Path(__file__).parent


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    (store / "example.csv").write_text("rooms,<b>area</b>\n1.5,0.1\n3,4\n")
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 100.0]])
    archives = [
        pack(model, name="price", examples=[store / "example.csv"], store=store),
        archive(store, "texts", HERE / "texts_handler.py", "1.0"),
        archive(store, "texts", HERE / "texts_handler.py", "2.0"),
        archive(store, "untyped", HERE / "untyped_handler.py"),
        archive(store, "probe", PROBE),
        archive(store, "lengths", TEST_HANDLERS / "lengths.py"),
    ]
    settings = {"model_store": str(store), "enable_model_api": True}
    with serve(*archives, engine="native", settings=settings) as running:
        yield running


@pytest.fixture
def predict(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def predict(*words, status=0, **terminal):
        connection = "--address", server.address, "--key-file", str(server.key_file)
        arguments = ["predict", *words, *connection]
        result = CliRunner(**terminal).invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return predict
