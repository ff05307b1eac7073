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
from tensorferry.engines.torchserve.process import gpu_numbers
from tests.paths import ROOT, TEST_HANDLERS

NAMES = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6,MIG-1c2f4e7a-5b1d-5c3e-9d0a-7e6f5a4b3c2d"
# Makes torch count three GPUs in a native server's workers, and nowhere else.
THREE_GPUS_HOOK = """
import os

def pretend():
    import torch
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 3

os.register_at_fork(after_in_child=pretend)
"""
TELLS_ITS_GPU = """
import os

def handle(data, context):
    if data is None:
        gpu_id = context.system_properties["gpu_id"]
        name = f"{context.model_name} {gpu_id} {os.environ['CUDA_VISIBLE_DEVICES']} {os.getpid()}"
        open(os.path.join(os.environ["TOLD"], name), "x").close()
    return data
"""


def test_native_workers_take_the_gpus_in_turn(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(THREE_GPUS_HOOK)
    (tmp_path / "tells.py").write_text(TELLS_ITS_GPU)
    (told := tmp_path / "told").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", NAMES)
    monkeypatch.setenv("TOLD", str(told))
    configs = {
        "spread": "minWorkers: 3",
        "pinned": "minWorkers: 2\ndeviceType: gpu\ndeviceIds: [2]",
        "without": "deviceType: cpu",
    }
    for name, config in configs.items():
        (tmp_path / "config.yaml").write_text(config)
        archive(tmp_path, name, tmp_path / "tells.py", config_file=tmp_path / "config.yaml")
    tensorferry.serve(tmp_path, engine="native").stop()
    found = sorted(path.name.rpartition(" ")[0] for path in told.iterdir())
    expected = ["pinned 2", "pinned 2", "spread 0", "spread 1", "spread 2", "without None"]
    assert found == [f"{place} {NAMES}" for place in expected]


@pytest.mark.parametrize(
    ("on", "visible", "gpu_id"), [("native", NAMES, 0), ("torchserve", "2,0", 1)]
)
def test_the_visible_gpus_reach_the_worker_and_an_unused_one_is_told(
    on, visible, gpu_id, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    placed = archive(tmp_path, "placed", TEST_HANDLERS / "placed.py")
    with tensorferry.serve(placed, engine=on) as server, server.client() as client:
        assert client.predict("placed", None) == {"gpu_id": gpu_id, "visible": visible}
    why = f"the worker was given GPU {gpu_id}, but torch"
    warning = f"warning: placed: the model runs on the CPU: {why}"
    assert capfd.readouterr().err.count(warning) == 1


@pytest.mark.parametrize(
    ("visible", "counted"),
    [
        ("2, 0", "2,0"),
        ("1,-1,0", "1"),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("", ""),
    ],
)
def test_the_frontend_counts_the_gpus_that_cuda_would(visible, counted):
    assert gpu_numbers(visible) == counted


def test_torchserve_is_not_started_with_gpu_names(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", NAMES)
    placed = archive(tmp_path, "placed", TEST_HANDLERS / "placed.py")
    with pytest.raises(tensorferry.Error, match=r"only numbers in CUDA_VISIBLE_DEVICES.*native"):
        tensorferry.serve(placed, engine="torchserve")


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
    assert not re.search(r"(?m)^(met|MISSED) ", shown)
    [row] = re.findall(
        r"(?m)^\| 4 MiB \| (\S+) \| (\S+) \| \S+ \| \S+ \| ([+-]\S+) \| \d+% \|$", shown
    )
    bare, reply, added = map(float, row)
    assert added == pytest.approx((reply - bare) * 1000, abs=1.1)  # as printed, they are rounded
    assert len(re.findall(r"(?m)^\| [18] \|( [+-]?[\d.]+ \|){4} [1-9]\d*% \|$", shown)) == 2
    with torch.device("meta"):
        assert sum(weight.numel() for weight in networks.resnet50().parameters()) == 25_557_032


def test_the_target_is_nine_tenths_from_4_mib_up(capsys):
    assert gpu.judged({gpu.MIB: 0.1, 4 * gpu.MIB: 0.899, 16 * gpu.MIB: 0.9}) == [False, True]
    claim = "device to reply has 90% of a bare pinned copy's speed"
    shown = capsys.readouterr().out
    assert shown == f"\nMISSED  {claim}, 4 MiB: 89.9%\nmet     {claim}, 16 MiB: 90.0%\n"


def test_make_test_gpu_builds_no_environment():
    shown = subprocess.check_output(["make", "-n", "test-gpu", "PYTHON=own", "WHEELS=w"], cwd=ROOT)
    assert shown.split() == b'own scripts/check_gpu.py --wheels "w"'.split()


def test_a_missing_package_is_named_and_the_docs_list_them_all(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "development.md").read_text()
    assert [name for name in check_gpu.PACKAGES.values() if f"`{name}`" not in page] == []
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setitem(check_gpu.PACKAGES, "absent_module", "absent-package")
    with pytest.raises(SystemExit, match=re.escape(f"{sys.executable} lacks absent-package. ")):
        check_gpu.prepare(None, tmp_path)


def test_the_report_keeps_each_steps_outcome(tmp_path):
    report = check_gpu.Report(tmp_path / "report.md")
    report.step("Good", ["-c", "print('figures')"], 60)
    report.step("Bad", ["-c", "raise SystemExit('why')"], 60)
    report.step("Endless", ["-c", "import signal; signal.pause()"], 0)
    assert report.failed == ["Bad", "Endless"]
    outcomes = "Good: passed.*figures.*Bad: failed.*why.*Endless: ran out of time"
    assert re.search(outcomes, report.path.read_text(), re.DOTALL)


def test_the_report_tells_a_missed_target_from_a_failure(tmp_path):
    report = check_gpu.Report(tmp_path / "report.md")
    missing = ["-c", f"raise SystemExit({gpu.MISSED_TARGET})"]
    report.step("Slow", missing, 60, is_benchmark=True)
    report.conclude()
    assert "## Slow: missed a target" in report.path.read_text()
    assert report.path.read_text().endswith("\nMissed a target: Slow. Every test passed.\n")
    report.step("Broken", ["-c", "1 / 0"], 60, is_benchmark=True)
    report.step("Test", missing, 60)
    report.conclude()
    assert report.path.read_text().endswith("\nFailed: Broken, Test. Missed a target: Slow.\n")


def test_a_rehearsal_gives_no_verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = check_gpu.Report(tmp_path / "report.md", is_rehearsal=True)
    assert report.step("The machine", ["-c", check_gpu.DESCRIBE, "--rehearse"], 60)
    report.conclude()
    text = report.path.read_text()
    assert re.search("The machine: ran,.*no CUDA device.*says nothing about a GPU", text, re.DOTALL)
    assert not re.search("(?i)passed|failed", text)


def test_the_report_needs_nothing_that_python_3_9_lacks(tmp_path, monkeypatch):
    monkeypatch.delattr("datetime.UTC", raising=False)
    (report := check_gpu.Report(tmp_path / "report.md")).conclude()
    assert re.fullmatch(r"# GPU report, [\d :-]{16} UTC\n\nAll passed\.\n", report.path.read_text())
