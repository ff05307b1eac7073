"""bench on an archive, which it serves itself."""

import json
import math

import psutil
import pytest

from tensorferry.bench import tuning
from tests.bench.test_judging import report_of
from tests.bench.test_judging import result as figures


@pytest.fixture
def leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def test_it_tries_each_setting_and_confirms_the_best(
    command, embed_archive, tmp_path, leaves_no_process
):
    flags = "--workers", 1, "--batch-sizes", "1,8", "--seconds", 0.5, "--p99", 60_000
    result = command(embed_archive, *flags, "--json", "--chart", tmp_path / "chart.svg")
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert found["requests"]["source"] == "examples"
    rows = [(row["batch_size"], row["callers"]) for row in found["results"]]
    assert rows[:4] == [(1, 2), (1, 1), (8, 16), (8, 8)]
    largest = [max(map(int, row["batch_sizes"])) for row in found["results"]]
    assert largest[:2] == [1, 1]
    assert largest[2] > 4  # which is the archive's own
    best = found["best"]
    assert rows.count((best["batch_size"], best["callers"])) == 2
    assert found["flags"] == f"--workers 1 --batch-size {best['batch_size']}"
    assert "1 worker, batch size 8" in (tmp_path / "chart.svg").read_text()


def test_it_gives_up_on_a_budget_that_one_call_exceeds(command, embed_archive, leaves_no_process):
    result = command(embed_archive, "--p99", 1, "--seconds", 0.2)
    assert result.exit_code == 1
    assert "Nothing that was tried meets a p99 of 1 ms" in result.stdout
    assert "so no other settings were tried" in " ".join(result.stdout.split())
    assert "tensorferry serve" not in result.stdout
    assert "Loading" not in result.stderr


def test_it_skips_batch_sizes_for_a_model_that_runs_alone(command, probe_archive, asking):
    flags = "--workers", 1, "--batch-sizes", "2,4", "--callers", 3, "--seconds", 0.2
    found = json.loads(
        command(probe_archive, asking("echo"), *flags, "--p99", 6e4, "--json").stdout
    )
    assert [(row["batch_size"], row["callers"]) for row in found["results"]] == [(2, 3)] * 2
    assert any("do not share a pass" in note for note in found["notes"])


def test_the_time_limit_covers_the_start(command, embed_archive, leaves_no_process):
    result = command(embed_archive, "--p99", 50, "--seconds", 0.01, "--time-limit", 0.1)
    assert result.exit_code == 1
    assert "raise --time-limit" in result.stderr


def test_it_confirms_winners_until_one_holds():
    report = report_of(*(figures(workers, speed=100 * workers) for workers in range(1, 6)))
    plan = [result.settings for result in report.results]
    search = tuning.Search(None, None, report, plan, math.inf, served=None)
    search._serve = lambda _: True
    search._measure = lambda settings, _: report.results.append(
        figures(*settings, p99=10 if settings.workers == 1 else 30)
    )
    search.confirm()
    assert [result.settings.workers for result in report.results[5:]] == [5, 4, 3, 2, 1]
