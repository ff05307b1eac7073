"""A GPU that is gone for good does not keep a model from its workers."""

import os

import tensorferry
from benchmarks.archiver import archive
from tests.served.helpers import eventually
from tests.test_gpu_setup import THREE_GPUS_HOOK

HANDLER = """
import os
from pathlib import Path

def handle(data, context):
    gpu_id = str(context.system_properties["gpu_id"])
    if Path(os.environ["GONE"], gpu_id).exists():
        os._exit(1)
    return data and [gpu_id]
"""


def test_a_worker_that_cannot_load_on_its_gpu_takes_another(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(THREE_GPUS_HOOK)
    (tmp_path / "tells.py").write_text(HANDLER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("GONE", str(tmp_path))
    archive(tmp_path, "m", tmp_path / "tells.py")
    with (
        tensorferry.serve(tmp_path, engine="native", workers=1) as server,
        server.client() as client,
    ):

        def gpu():
            try:
                return bytes(client.predict("m", fields={"data": b""}, raw=True))
            except tensorferry.Error:
                return None

        assert gpu() == b"0"
        (tmp_path / "0").touch()
        assert eventually(lambda: gpu() == b"1")
        (tmp_path / "0").rename(tmp_path / "1")  # its own GPU is back
        assert eventually(lambda: gpu() == b"0")
