import functools
import subprocess
import sys
from pathlib import Path

import pytest

import tensorferry


@functools.cache
def modules_after(code, cwd=None):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True, cwd=cwd).split())


def test_every_export_resolves():
    assert all(getattr(tensorferry, name).__name__ == name for name in tensorferry.__all__)


def test_a_caller_loads_no_torchserve_and_a_worker_no_grpc():
    assert not {"ts", "google.protobuf"} & modules_after("from tensorferry import Client")
    assert "grpc" not in modules_after("from tensorferry import TensorHandler")
    assert "torch" not in modules_after("import tensorferry")


def test_the_client_and_the_codec_import_no_torch():
    code = "import tensorferry as t, numpy"
    code += "; t.Client(), t.AsyncClient(), t.Spec(bytes), t.encode({'x': numpy.ones(2)})"
    assert "torch" not in modules_after(f"{code}; assert t.decode(t.encode([b'x'])) == [b'x']")


def test_a_worker_loads_no_reader_of_other_files():
    loaded = modules_after("from tensorferry import TensorHandler")
    ours = {name.removeprefix("tensorferry.") for name in loaded if name.startswith("tensorferry.")}
    assert {name for name in ours if name.startswith("files.")} == {
        f"files.{name}"
        for name in (
            "checkpoints",
            "disk",
            "labels",
            "mar",
            "members",
            "models",
            "needs",
            "properties",
            "own_code",
        )
    }
    assert not {"interop.triton", "interop.tensor_proto", "interop.plain"} & ours
    assert "charset_normalizer" not in loaded


@pytest.mark.parametrize("order", [1, -1])
def test_the_client_imports_beside_other_stubs(generated, order):
    steps = ["import tensorferry; tensorferry.Client()", "import tritonclient.grpc, inference_pb2"]
    loaded = modules_after("\n".join(steps[::order]), cwd=Path(generated[0].__file__).parent)
    assert {"tensorferry.client", "tritonclient.grpc", "inference_pb2"} <= loaded
