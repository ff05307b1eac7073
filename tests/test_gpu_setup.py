"""What surrounds a GPU worker, as far as it runs without one: the server, and `make test-gpu`."""

import os
import re
import subprocess
import sys

import pytest
import torch

import tensorferry
from benchmarks import gpu, networks
from benchmarks.archiver import archive
from scripts import check_gpu
from tensorferry.server import gpus
from tests.paths import ROOT, TEST_HANDLERS

NAMES = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6,MIG-1c2f4e7a-5b1d-5c3e-9d0a-7e6f5a4b3c2d"


def test_gpus_that_are_named_reach_the_worker_and_an_unused_one_is_told(
    tmp_path, monkeypatch, capfd
):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['THEIRS'] = str(os.getpid())")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", NAMES)
    placed = archive(tmp_path, "placed", TEST_HANDLERS / "placed.py")
    with tensorferry.serve(placed) as server, server.client() as client:
        found = client.predict("placed", None)
    assert found == {"gpu_id": 1, "visible": NAMES, "ran_their_sitecustomize": True}
    warning = "warning: placed: the model runs on the CPU: the worker was given GPU 1, but torch"
    assert capfd.readouterr().err.count(warning) == 1


@pytest.mark.parametrize(
    ("visible", "counted"),
    [
        ("2, 0", "2,0"),
        ("1,-1,0", "1"),
        ("GPU-89,3", "0,1"),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("", ""),
    ],
)
def test_the_frontend_counts_the_gpus_that_cuda_would(tmp_path, visible, counted):
    environment = {"CUDA_VISIBLE_DEVICES": visible}
    assert gpus.variables(environment, tmp_path)["CUDA_VISIBLE_DEVICES"] == counted
    assert gpus.are_hidden(environment) == (not counted)
    assert (gpus.variables({}, tmp_path), gpus.are_hidden({})) == ({}, False)


def test_the_image_has_gkes_driver_on_its_paths():
    [line] = re.findall(r"(?m)^ENV (.*)", (ROOT / "deploy" / "Dockerfile").read_text())
    shown = subprocess.check_output(
        ["sh", "-c", f'{line}; echo "$PATH $LD_LIBRARY_PATH"'], text=True
    )
    assert shown == f"{os.environ['PATH']}:/usr/local/nvidia/bin /usr/local/nvidia/lib64\n"


def test_the_demo_runs_without_tf32():
    probe = "archive: ; @echo $$NVIDIA_TF32_OVERRIDE; false"
    old = ["--assume-old=java", "--assume-old=build/pose.pt"]
    command = ["make", "--file=Makefile", "--file=-", *old, "demo"]
    run = subprocess.run(command, cwd=ROOT, input=probe, capture_output=True, text=True)
    assert run.stdout == "0\n"


def test_the_benchmarks_code_runs(capsys):
    gpu.main(gpu.REHEARSAL)
    shown = capsys.readouterr().out
    assert re.search(r"(met|MISSED) +device to reply has 90% of a bare pinned copy.*4 MiB", shown)
    assert len(re.findall(r"(?m)^\| [18] \|( [+-]?[\d.]+ \|){4} [1-9]\d*% \|$", shown)) == 2
    with torch.device("meta"):
        assert sum(weight.numel() for weight in networks.resnet50().parameters()) == 25_557_032


def test_make_test_gpu_builds_no_environment():
    shown = subprocess.check_output(["make", "-n", "test-gpu", "PYTHON=own", "WHEELS=w"], cwd=ROOT)
    assert shown.split() == b'own scripts/check_gpu.py --wheels "w"'.split()


def test_a_missing_package_is_named_and_the_docs_list_them_all(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "gpu.md").read_text()
    assert [name for name in check_gpu.PACKAGES.values() if f"`{name}`" not in page] == []
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setitem(check_gpu.PACKAGES, "absent_module", "absent-package")
    with pytest.raises(SystemExit, match=re.escape(f"{sys.executable} lacks absent-package. ")):
        check_gpu.prepare(None, tmp_path)


def test_the_report_keeps_each_steps_outcome(tmp_path):
    report = check_gpu.Report(tmp_path / "report.md", "Title")
    report.step("Good", ["-c", "print('figures')"], 60)
    report.step("Bad", ["-c", "raise SystemExit('why')"], 60)
    report.step("Endless", ["-c", "import signal; signal.pause()"], 0)
    assert report.failed == ["Bad", "Endless"]
    outcomes = "Good: passed.*figures.*Bad: failed.*why.*Endless: ran out of time"
    assert re.search(outcomes, report.path.read_text(), re.DOTALL)
