"""A fault that ruins the device retires its worker, and only its cause is blamed."""

import json
import subprocess
import sys

import pytest
import torch

import tensorferry
from tensorferry import InferenceError, Unavailable
from tensorferry.protocol.failures import DeviceFailed, read_failure, write_failure
from tensorferry.runner import devices
from tests.handler.gpu import faulty
from tests.paths import ROOT, TEST_HANDLERS

BAD, BLAMED, RETRY = 99, "InferenceError", "Unavailable, retry alone"


@pytest.fixture
def batches(gpu_id, tmp_path):
    def run(hook, *numbers, alone=False):
        if gpu_id is None:
            return faulty.run(tmp_path, None, hook, numbers, alone)
        command = [sys.executable, "-m", faulty.__name__, tmp_path]
        output = subprocess.check_output([*command, json.dumps([hook, numbers, alone])], cwd=ROOT)
        return json.loads(output.splitlines()[-1])

    return run


@pytest.mark.parametrize("hook", ["prepare", "forward", "stream", "a stream's end"])
def test_a_lone_request_is_blamed_and_the_worker_ends(batches, hook):
    first = 0 if hook == "a stream's end" else 3
    assert batches(hook, [3], [BAD], [4]) == [[[first], [BLAMED], [RETRY]], True]


@pytest.mark.parametrize("hook", ["prepare", "forward", "shared pass"])
def test_batch_mates_are_told_to_try_again(batches, hook):
    assert batches(hook, [1, BAD, 2]) == [[[RETRY] * 3], True]


@pytest.mark.parametrize(
    ("hook", "alone"), [("shared pass", True), ("stream", False), ("prepare", True)]
)
def test_requests_that_run_apart_show_the_cause(batches, hook, alone):
    assert batches(hook, [1, BAD, 2], alone=alone) == [[[1, BLAMED, RETRY]], True]


def test_an_ordinary_error_costs_no_worker(batches):
    assert batches("prepare", [1, -1, 2]) == [[[1, BLAMED, 2]], False]


def test_under_load_the_advice_is_to_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "transfer_for", faulty.LateFaults)
    (hook := tmp_path / "hook.txt").write_text("forward")
    options = {"extra_files": [hook], "config": {"deviceType": "cpu"}}
    with tensorferry.load(TEST_HANDLERS / "lookup.py", **options) as model:
        with pytest.raises(InferenceError, match="device-side assert"):
            model.predict(torch.tensor([BAD]))
        with pytest.raises(Unavailable, match="restart your program") as later:
            model.predict(torch.tensor([1]))
    assert "try again" not in str(later.value)


def test_the_advice_to_retry_travels_beside_a_code_that_every_client_knows():
    written = write_failure(DeviceFailed("again"), 1000)
    assert json.loads(written)["code"] == "Unavailable"
    assert type(read_failure(memoryview(written))) is DeviceFailed
    assert type(read_failure(memoryview(write_failure(Unavailable("no"), 1000)))) is Unavailable
