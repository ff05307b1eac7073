"""TorchServe's modes that a TensorHandler cannot run in."""

import pytest

import tensorferry
from tensorferry.archive.config import check_modes

OURS = """
import tensorferry
class Handler(tensorferry.TensorHandler):
    def load(self, folder): return abs
"""


def test_pack_refuses_one_for_a_tensor_handler_alone(tmp_path):
    def pack(source):
        (tmp_path / "h.py").write_text(source)
        config = {"continuousBatching": True}
        tensorferry.pack(None, name="m", handler=tmp_path / "h.py", config=config, store=tmp_path)

    with pytest.raises(tensorferry.Error, match="cannot run with TorchServe's continuousBatching"):
        pack(OURS)
    assert not (tmp_path / "m.mar").exists()
    pack("def handle(data, context): return data")
    assert (tmp_path / "m.mar").exists()


@pytest.mark.parametrize("key", ["asyncCommunication", "sequenceBatching", "micro_batching"])
def test_each_is_named(key):
    check_modes({key: False, "parallelType": "tp", "useJobTicket": True})
    with pytest.raises(tensorferry.Error, match=key):
        check_modes({key: True})
