"""The log as the command `tensorferry serve` prints it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import tensorferry
from benchmarks.archiver import archive
from tensorferry.cli import main
from tests.managed.test_commands import serving
from tests.paths import PROBE
from tests.served.helpers import eventually


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_slow_call_is_logged_while_the_server_stops(tmp_path, log_format):
    probe = archive(tmp_path, "probe", PROBE)
    begun = tmp_path / "begun"
    request = ("mark", (str(begun), 1.5, 1))
    with (
        ThreadPoolExecutor(1) as pool,
        serving(tmp_path, probe, "--log-format", log_format) as (address, said),
    ):
        call = pool.submit(tensorferry.Client(address).predict, "probe", request, request_id="last")
        assert eventually(begun.exists)
    assert len(call.result()) == 1
    lines = said().splitlines()
    assert sum("slow call" in line and "last" in line for line in lines) == 1
    if log_format == "json":
        assert "Stopping ..." in [json.loads(line)["message"] for line in lines]


def test_an_error_at_the_start_is_json_too(tmp_path):
    result = CliRunner().invoke(main, ["serve", str(tmp_path), "--log-format", "json"])
    line = json.loads(result.output)
    assert (result.exit_code, line["level"]) == (1, "ERROR")
    assert "holds no .mar file" in line["message"]
