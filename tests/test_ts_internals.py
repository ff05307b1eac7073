"""Each private name of TorchServe that tensorferry uses still does what the code relies on."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
from ts import model_service_worker
from ts.model_loader import TsModelLoader
from ts.service import Service
from ts.torch_handler.request_envelope.base import BaseEnvelope

from tensorferry.worker import ts_internals
from tensorferry.worker.context import new_metrics

SOURCE = Path(ts_internals.__file__)
FUNCTION = "def handle(data, context): return data"
CLASS = "class H:\n    def initialize(self, _): pass\n    def handle(self, data, _): return data"


@pytest.fixture
def load(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(tmp_path)
    name = re.sub(r"\W", "_", request.node.name)

    def load(source, envelope=None, wrap=lambda *entry_points: entry_points):
        (tmp_path / f"{name}.py").write_text(source)
        loader = ts_internals.Loader(wrap)
        return loader.load("m", str(tmp_path), f"{name}.py", None, 1, envelope)

    return load


@pytest.mark.parametrize("source", [FUNCTION, CLASS], ids=["function", "class"])
def test_the_loader_wraps_the_entry_point(load, source):
    service = load(source, wrap=lambda handle, initialize: (("wrapped", handle), initialize))
    mark, handle = ts_internals.entry_point(service)
    assert (mark, handle([1], None)) == ("wrapped", [1])


def test_the_loader_gives_the_handlers_own_import_error(load):
    with pytest.raises(ModuleNotFoundError, match="'not_installed'"):
        load("import not_installed")


@pytest.mark.parametrize("envelope", [None, "json", "kserve", "kservev2"])
def test_remove_envelope(load, envelope):
    service = load(CLASS, envelope)
    assert ts_internals.remove_envelope(service) == envelope
    assert ts_internals.entry_point(service)([b"bare"], service.context) == [b"bare"]


def test_the_worker_hands_its_service_to_once_loaded(tmp_path, monkeypatch):
    (tmp_path / "loaded_once.py").write_text(FUNCTION)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Service, "set_cl_socket", Service.set_cl_socket)  # to undo the patch
    assert not ts_internals.is_torchserves_worker()
    monkeypatch.setitem(sys.modules, "__main__", model_service_worker)
    assert ts_internals.is_torchserves_worker()
    names = []
    ts_internals.once_loaded(lambda service: names.append(service.context.model_name))
    command = {"modelPath": bytes(tmp_path), "modelName": b"m", "handler": b"loaded_once.py"}
    commands = mock.Mock(side_effect=[(b"L", {**command, "batchSize": 1}), SystemExit])
    monkeypatch.setattr(model_service_worker, "retrieve_msg", commands)
    worker = object.__new__(model_service_worker.TorchModelServiceWorker)  # which would listen
    worker.metrics_cache = new_metrics("m")
    with pytest.raises(SystemExit):
        worker.handle_connection(mock.Mock())
    assert names == ["m"]


def test_no_other_module_uses_a_private_name_of_torchserve_or_ray():
    owners = TsModelLoader, Service("m", "", None, None, None, 1)
    names = {name for owner in owners for name in dir(owner) if re.match("_[^_]", name)}
    names |= set(BaseEnvelope.__init__.__code__.co_names) - {"context"}
    private = re.compile(
        rf"(?<!\bself)\.({'|'.join(names)})\b|\b(ts|ray|serve)(\.\w+)*(\.| import )_[a-z]"
    )
    for line in ("service._entry_point", "from ray._private import x", "ray.serve._x"):
        assert private.search(line)
    sources = [path for path in SOURCE.parents[1].rglob("*.py") if path != SOURCE]
    found = [path.name for path in sources if private.search(path.read_text())]
    assert found == ["ray_internals.py"]
