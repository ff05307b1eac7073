"""The distribution tensorferry-client in a clean venv, and arrays="numpy" beside torch."""

import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import tomllib
import torch

import tensorferry
from tensorferry.interop.tensor_proto import write_tensor_proto
from tests.paths import ROOT

pytestmark = pytest.mark.engines("native")

NUMPY_PATHS = ROOT / "tests" / "numpy_paths.py"
BFLOAT16 = {"data": tensorferry.encode(("echo", torch.ones(2, dtype=torch.bfloat16)))}
PROTO = {"reply": write_tensor_proto(torch.ones(2))}
MEASURE = """
import re, time
start = time.thread_time()
from tensorferry import AsyncClient, Client, decode, encode
seconds = time.thread_time() - start
print(seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024)
"""


def run(*command, **how):
    ignored = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    return subprocess.run(command, env=environment, capture_output=True, text=True, **how)


def output(*command, **how):
    result = run(*command, **how)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The working tree, as a repository."""
    folder = tmp_path_factory.mktemp("project")
    for name in ("src", "client"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in (".gitignore", "pyproject.toml", "LICENSE", "config.properties", "log4j2.xml"):
        shutil.copy(ROOT / name, folder)
    for words in ("init -q", "add .", "-c user.name=test -c user.email= commit -qm test"):
        output("git", *words.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def python(project, tmp_path_factory):
    """That of a venv with the client from a git URL, and with nothing else."""
    folder = tmp_path_factory.mktemp("venv")
    output(sys.executable, "-m", "venv", "--without-pip", folder)
    python, url = folder / "bin" / "python", f"git+{project.as_uri()}#subdirectory=client"
    install = "install", "--no-compile", "--constraint", ROOT / "constraints.txt", url
    output(sys.executable, "-m", "pip", "--python", python, *install)
    return python


def test_it_brings_only_numpy_and_grpc(python):
    code = "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"
    names = set(output(python, "-c", code).split()) - {"typing_extensions"}  # which is gRPC's
    assert names == {"tensorferry-client", "numpy", "grpcio"}


def test_it_calls_on_every_path(python, server):
    assert output(python, NUMPY_PATHS, server.address).startswith(str(python.parents[1]))


def test_it_imports_quickly_in_little_memory(python):
    """CPU time, and the best of a few, so that a busy machine does not fail it."""
    runs = [map(float, output(python, "-c", MEASURE).split()) for _ in range(5)]
    seconds, size = map(min, zip(*runs, strict=True))
    assert seconds < 0.5
    assert size < 80e6


@pytest.mark.parametrize(
    ("code", "said"),
    [
        *(
            (f"from tensorferry import {name}", f"{name} needs torch, which is not installed; inst")
            for name in ("pack", "serve", "load", "Server", "TensorHandler")
        ),
        ("t.Client(arrays='torch')", 'install it, or pass arrays="numpy"'),
        ("client.predict('probe', 1, device='cuda')", "this client gives NumPy arrays"),
        ("next(client.map('probe', [1], progress=True))", "pip install rich"),
        (f"client.predict('probe', fields={BFLOAT16})", "pip install ml_dtypes"),
        (f"client.predict('classifier', fields={PROTO})", "reading one needs torch"),
    ],
    ids=lambda text: text[:40],
)
def test_it_says_what_to_install(python, server, code, said):
    start = f"import tensorferry as t; client = t.Client({server.address!r})"
    assert said in run(python, "-c", f"{start}\n{code}").stderr.splitlines()[-1]


def test_its_command_says_what_to_install(python):
    for command in ([python.with_name("tensorferry")], [python, "-m", "tensorferry"]):
        result = run(*command, "serve")
        assert result.returncode == 1
        assert result.stderr.startswith("Error: the tensorferry command needs torch")
        assert "`pip install .`" in result.stderr


def test_help_and_a_star_import_work(python):
    code = "import tensorferry; from tensorferry import *; help(tensorferry); decode, Client"
    assert "class AsyncClient" in output(python, "-c", code)


def test_an_empty_folder_named_torch_is_not_torch(python, tmp_path):
    (tmp_path / "torch").mkdir()
    code = "import numpy, tensorferry as t; print(type(t.decode(t.encode(numpy.ones(1)))))"
    assert "ndarray" in output(python, "-c", code, cwd=tmp_path)


def test_its_wheel_holds_the_sources_with_or_without_an_sdist_between(project, tmp_path):
    listed = output("git", "ls-files", cwd=project / "src").splitlines()
    sources = {name: (project / "src" / name).read_bytes() for name in listed}
    for name, flags in (("direct", ["--wheel"]), ("from_sdist", [])):
        build = "-m", "build", "--no-isolation", "--outdir", tmp_path / name, *flags
        output(sys.executable, *build, project / "client")
        with zipfile.ZipFile(*(tmp_path / name).glob("*.whl")) as wheel:
            files = {name: wheel.read(name) for name in wheel.namelist()}
        assert {name: data for name, data in files.items() if ".dist-info/" not in name} == sources
        assert (project / "LICENSE").read_bytes() in files.values()


def test_the_two_distributions_agree():
    whole, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert client["version"] == whole["version"] == tensorferry.__version__
    assert set(client["dependencies"]) <= set(whole["dependencies"])


def test_numpy_arrays_beside_torch_do_not_import_it(server):
    """Here ml_dtypes is installed too."""
    output(sys.executable, NUMPY_PATHS, server.address, "numpy")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_proto_reply_is_an_array_too(server, dtype):
    data = write_tensor_proto(torch.tensor([[1, 2.5]], dtype=dtype))
    with server.client(arrays="numpy") as client:
        array = client.predict("classifier", fields={"reply": data})
    assert (type(array), f"torch.{array.dtype}") == (np.ndarray, str(dtype))
    assert array.tolist() == [[1, 2.5]]
