"""What surrounds a GPU worker, as far as it runs without one: the server, and `make test-gpu`."""

import os
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

import tensorferry
from benchmarks import gpu, networks
from benchmarks.archiver import archive
from scripts import check_gpu
from tensorferry.engines.torchserve.process import gpu_numbers
from tensorferry.worker.gpus import gpu_for
from tensorferry.worker.stock import configured_gpu
from tests.paths import ROOT, TEST_HANDLERS

VISIBLE = "CUDA_VISIBLE_DEVICES"
UUIDS = [f"{n}932f937-d72c-4106-c12f-20bd9faed9f6" for n in "abc"]
NAMES = ",".join(f"GPU-{uuid}" for uuid in UUIDS)
MIGS = [f"MIG-{uuid}" for uuid in UUIDS]
# Makes torch find three GPUs in a native server's workers, and nowhere else.
THREE_GPUS_HOOK = f"""
import os, types

def pretend():
    import torch
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: 3
    torch.cuda.get_device_properties = lambda n: types.SimpleNamespace(uuid={UUIDS}[n])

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
        "named": "deviceIds: [GPU-b932]",
        "without": "deviceType: cpu",
    }
    for name, config in configs.items():
        (tmp_path / "config.yaml").write_text(config)
        archive(tmp_path, name, tmp_path / "tells.py", config_file=tmp_path / "config.yaml")
    tensorferry.serve(tmp_path, engine="native").stop()
    found = sorted(path.name.rpartition(" ")[0] for path in told.iterdir())
    spread = ["spread 0", "spread 1", "spread 2"]
    expected = ["named 1", "pinned 2", "pinned 2", *spread, "without None"]
    assert found == [f"{place} {NAMES}" for place in expected]


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": ""})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda n: Mock(uuid=UUIDS[n]))


def place_of(turn, visible, most, ids):
    """The number of a worker's GPU, or the name of the only one that it is shown."""
    os.environ.pop(VISIBLE, None)
    os.environ.update({VISIBLE: visible} if visible else {})
    number = gpu_for(turn, most, list(map(str, ids)))
    if os.environ.get(VISIBLE) == visible:
        return number
    assert number == 0
    return os.environ[VISIBLE]


@pytest.mark.parametrize(
    ("visible", "most", "ids", "places"),
    [
        (None, 2, [], [0, 1, 0]),
        (None, None, ["GPU-c932", 0], [2, 0, 2]),
        ("4,5,6", None, [f"GPU-{UUIDS[1]}"], [1, 1, 1]),
        (", ".join(MIGS), None, [], MIGS),
        (",".join(MIGS), 2, [], [*MIGS[:2], MIGS[0]]),
        (",".join(MIGS), None, [2, "MIG-a9"], [MIGS[2], MIGS[0], MIGS[2]]),
        (f"{MIGS[0]},-1,{MIGS[1]}", None, [], [MIGS[0]] * 3),
        (None, None, MIGS[1:], [*MIGS[1:], MIGS[1]]),
        (",".join(MIGS), 0, [], [None] * 3),
    ],
)
def test_gpus_go_by_number_or_by_name(three_gpus, visible, most, ids, places):
    assert [place_of(turn, visible, most, ids) for turn in range(3)] == places


@pytest.mark.parametrize(
    ("visible", "most", "ids", "error"),
    [
        (None, None, [0, 3], "name GPU 3, but there are only 3"),
        (None, 2, ["GPU-c932"], "name GPU-c932, which is not one of the server's 2 GPUs"),
        (None, None, ["GPU-f"], "name GPU-f, which is not one"),
        ("0,1,2", None, ["MIG-f"], "name MIG-f, which is not one"),
        (",".join(MIGS[:2]), None, MIGS[2:], "which is not one of the server's 2 GPUs"),
        (",".join(MIGS), None, [3], "name GPU 3, but there are only 3"),
        (None, None, ["cuda:0"], "expected its deviceIds to be numbers, or names.*cuda:0"),
        (None, None, [-1], "expected its deviceIds"),
    ],
)
def test_a_gpu_that_the_server_may_not_use_is_refused(three_gpus, visible, most, ids, error):
    with pytest.raises(tensorferry.Error, match=error):
        place_of(0, visible, most, ids)


def test_load_and_pack_find_a_gpu_by_its_name(three_gpus):
    assert configured_gpu({"deviceIds": ["GPU-c932", 0]}, default=lambda: 1) == 2
    assert configured_gpu({"deviceIds": ["GPU-f"]}, default=lambda: 1) == 1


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
        r"(?m)^\| 4 MiB \| (\S+) \| (\S+) \|(?: \S+ \|){3} ([+-]\S+) \| \d+% \|$", shown
    )
    bare, reply, added = map(float, row)
    assert added == pytest.approx((reply - bare) * 1000, abs=1.1)  # as printed, they are rounded
    assert len(re.findall(r"(?m)^\| [18] \|( [+-]?[\d.]+ \|){4} [1-9]\d*% \|$", shown)) == 2
    assert re.search(r"(?m)^\| 4 MiB \| [\d.]+ \| [\d.]+ \|$", shown)
    with torch.device("meta"):
        assert sum(weight.numel() for weight in networks.resnet50().parameters()) == 25_557_032


def test_the_target_is_nine_tenths_from_4_mib_up(capsys):
    assert gpu.judged({gpu.MIB: 0.1, 4 * gpu.MIB: 0.899, 16 * gpu.MIB: 0.9}) == [False, True]
    claim = "device to segment has 90% of a bare pinned copy's speed"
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
