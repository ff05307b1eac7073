"""Stock TorchServe's default, as on SageMaker's image, is a worker for each core."""

import pytest

import tensorferry
from benchmarks.archiver import archive
from tests.stock_server import stock_server

HANDLER = """
import torch
import tensorferry
from tensorferry import cgroups

cgroups.usable_cores = lambda: 6
torch.set_num_threads(6)


class Threads(tensorferry.TensorHandler):
    def load(self, model_dir):
        self.at_load = torch.get_num_threads()

    def forward(self, x):
        return self.at_load, torch.get_num_threads()
"""


@pytest.mark.torchserve
def test_stock_torchserves_workers_divide_the_cores(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (handler := tmp_path / "threads.py").write_text(HANDLER)
    (config := tmp_path / "config.yaml").write_text("{minWorkers: 2, maxWorkers: 2}")
    with (
        stock_server(archive(tmp_path, "threads", handler, config_file=config)) as (address, home),
        tensorferry.Client(address, key_file=home / "key_file.json", timeout=180) as client,
    ):
        assert {client.predict("threads", 0) for _ in range(4)} == {(3, 3)}
