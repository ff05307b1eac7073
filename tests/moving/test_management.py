"""Odd requests that scripts send to TorchServe's management API, and the statuses they expect."""

import subprocess
import sys

import pytest

from benchmarks.archiver import archive
from tests.managed.helpers import manage
from tests.paths import ROOT


@pytest.mark.parametrize(
    ("method", "path", "parameters", "status"),
    [
        ("GET", "/models", {"limit": "", "next_page_token": ""}, 200),
        ("POST", "/models", {"url": ""}, 404),
        ("PUT", "/models/a", {"max_worker": -1}, 400),
        ("PUT", "/models/a", {"min_worker": -1}, 400),
    ],
)
def test_the_status(server, method, path, parameters, status):
    assert manage(server, method, path, **parameters)[0] == status


def test_a_model_that_runs_out_of_memory_as_it_loads(server, store, tmp_path):
    (tmp_path / "large.py").write_text("def handle(data, context): raise MemoryError('too large')")
    path = archive(store, "large", tmp_path / "large.py")
    try:
        status, answer = manage(server, "POST", "/models", url=path.name, initial_workers=1)
    finally:
        path.unlink()
    assert (status, "too large" in answer["message"]) == (507, True)


def test_a_server_on_another_network_is_not_taken_for_the_one_on_its_port(server):
    offline = ROOT / "scripts" / "offline.sh"
    if subprocess.run([offline, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")
    status = [sys.executable, "-m", "tensorferry", "status", "--address", server.address]
    run = subprocess.run([offline, *status], capture_output=True, text=True)
    assert "no `tensorferry serve` of yours is on port" in run.stderr
    assert server.address not in run.stderr
    find = "from tensorferry.client.loopback import *; print(key_file_at(endpoint_of({!r})))"
    finding = [sys.executable, "-c", find.format(server.address)]
    assert subprocess.check_output(finding, text=True).strip() == str(server.key_file.resolve())
    assert subprocess.check_output([offline, *finding], text=True).strip() == "None"
