import pytest
import torch

from tensorferry import encode
from tensorferry.runner.core import Runner
from tests.handler.gpu.marks import gpu_or


@pytest.fixture(params=gpu_or(None, 0))
def gpu_id(request):
    return request.param


@pytest.fixture
def on_device(gpu_id, subclass, tmp_path, monkeypatch):
    """Loads a live model on a GPU, or on the CPU with all the care that a GPU gets."""
    if gpu_id is None:
        monkeypatch.setattr(Runner, "bad_index_is_fatal", True)

    def load(model, *examples, batch=4, **settings):
        if isinstance(model, torch.nn.Module):
            model.to("cpu" if gpu_id is None else "cuda").eval()
        monkeypatch.setattr(torch, "model_under_test", model, raising=False)
        for number, example in enumerate(examples, 1):
            (tmp_path / f"example-{number}.safetensors").write_bytes(encode(example))
        body = "def load(self, model_dir): return torch.model_under_test"
        worker = subclass(body, settings, batch=batch, gpu_id=gpu_id)
        worker.notes = "\n".join(worker.runner.notes)
        return worker

    return load
