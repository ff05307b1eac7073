"""What bench concludes from its figures."""

import array
import shlex
import threading
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tensorferry.bench import chart
from tensorferry.bench.load import measure
from tensorferry.bench.options import parse
from tensorferry.bench.report import Report
from tensorferry.bench.results import PARTS, Load, Result, Settings
from tensorferry.cli import main

TIMING = {"direct": True, "shared_memory": False, "forward": 0.001}


def result(workers=1, size=1, speed=100, p99=10, shares=None, **others):
    """A second in which every call took `p99` ms, with those `shares` of the time in each part."""
    usual = {
        "load": Load(4),
        "settings": Settings(workers, size),
        "seconds": 1,
        "latencies": array.array("d", [p99 / 1000] * speed),
        "spent": {p: (shares or {"forward": 1}).get(p, 0) * speed * p99 / 1000 for p in PARTS},
        "batch_sizes": Counter({size: speed}),
        "paths": Counter(direct=speed),
        "is_complete": True,
    }
    return Result(**usual | others)


def report_of(*results, flags=""):
    options = parse(["pose", "--p99", "20", *flags.split()])
    options.archive = Path("my pose.mar")
    return Report(options, "<$pose^$>", "1.0", results=list(results))


def best(*results):
    return report_of(*results).best


def test_percentiles_are_latencies_of_real_calls():
    measured = Result(Load(1))
    for ms in range(200, 0, -1):
        measured.add(ms / 1000, 0, TIMING)
    expected = {"p50": 100, "p90": 180, "p99": 198, "mean": 100.5, "max": 200}
    assert measured.latency_ms == pytest.approx(expected)
    assert measured.time_ms == pytest.approx({"forward": 1, "transfer": 99.5})


@pytest.mark.parametrize(
    ("ms", "grows"),
    [
        ([21 + call for call in range(150)], True),  # 50 a second, for a model that takes 21 ms
        ([21] * 150, False),
        ([21] * 149 + [500], False),
        ([21] * 70 + list(range(500, 21, -10)) + [21] * 32, False),  # one stall
        ([min(21 + 3 * call, 150) for call in range(150)], False),  # batches grow, and settle
        ([21, 80, 150, 300], False),
    ],
)
def test_a_backlog_that_keeps_growing_is_told_from_a_slow_call(ms, grows):
    measured = Result(Load(64, rate=len(ms) / 3), seconds=3, is_complete=True)
    for latency in ms:
        measured.add(latency / 1000, 0, TIMING)
    assert measured.kept_up != grows
    assert measured.meets(1000) != grows


def test_ever_new_errors_take_bounded_room():
    measured = Result(Load(1))
    for count in range(100):
        measured.add_error(ValueError("x" * count))
    assert len(measured.causes) == 21
    assert measured.errors == 100


@pytest.mark.parametrize(
    ("rival", "wins"),
    [
        (result(2, 1, 150), True),
        (result(1, 8, 150), True),
        (result(2, 1, 103), False),
        (result(2, 1, 150, p99=21), False),
        (result(2, 1, 150, causes=Counter([("Timeout", "")])), False),
        (result(2, 1, 150, unfinished=1), False),
        (result(2, 1, 150, is_complete=False), False),
        (result(2, 1, 150, load=Load(64, 1000), unsent=850), False),
        (
            result(2, 1, load=Load(64, 300), latencies=[n / 1e4 for n in range(150)], seconds=0.5),
            False,
        ),
        (result(1, 8, 150, batch_sizes={1: 150}), False),
    ],
)
def test_what_beats_the_cheapest_settings(rival, wins):
    cheapest = result()
    assert best(cheapest, rival) is (rival if wins else cheapest)


def test_a_winner_that_misses_the_second_time_is_dropped():
    cheapest = result()
    assert best(cheapest, result(2, 1, 150), result(2, 1, 150, p99=30)) is cheapest


def test_a_smaller_batch_size_stands_in_only_at_a_load_that_it_held():
    light = result(2, 8, 316, load=Load(8), batch_sizes={4: 316})
    heavy = result(2, 8, 500, p99=30, load=Load(16))
    larger = result(2, 16, 556, load=Load(16), batch_sizes={8: 556})
    assert best(light, heavy, larger) is larger
    held = result(2, 8, 500, load=Load(16))
    assert best(light, held, larger) is held


@pytest.mark.parametrize("install", [False, True])
def test_the_commands_that_it_prints_are_real(tmp_path, monkeypatch, install):
    monkeypatch.chdir(tmp_path)
    Path("my pose.mar").touch()
    report = report_of(result(), result(2, 8, 300))
    report.options.install_requirements = install
    lines = report.to_text().splitlines()
    assert all(map(str.isascii, lines))
    for line, expected in zip(lines[-2:], ["serve", "deploy"]):
        _, name, *words = shlex.split(line)
        given = main.commands[name].make_context(name, words).params
        assert (name, given["workers"], given["batch_size"]) == (expected, 2, 8)
        assert given["install_requirements"] == install


@pytest.mark.parametrize("p99", [0.001, 20, 1e7])
def test_the_chart_names_its_lines_at_any_scale(tmp_path, p99):
    chart.save(report_of(result(p99=p99), result(2, speed=1)), tmp_path / "chart.svg")
    texts = {node.text for node in ElementTree.parse(tmp_path / "chart.svg").iterfind(".//{*}text")}
    assert {"1 worker, batch size 1", "2 workers, batch size 1", "budget: 20 ms"} <= texts
    assert {"best: 4 callers", "<$pose^$> 1.0 at localhost:7070"} <= texts


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({}, None),
        ({"bench_cores": 0.95}, "cpu"),
        ({"shares": {"late": 0.8, "forward": 0.2}}, "timing"),
        ({"shares": {"late": 0.8, "forward": 0.2}, "held_back": 90}, "callers"),
        ({"shares": {"late": 0.5, "queue": 0.4, "forward": 0.1}, "held_back": 90}, None),
    ],
)
def test_it_says_when_it_is_the_bottleneck(facts, cause):
    found = report_of(result(**facts)).to_plain()
    assert found["results"][0]["bench_bottleneck"] == cause
    assert any("bench itself" in note for note in found["notes"]) == bool(cause)


def test_a_call_that_ignores_its_timeout_is_left_behind():
    release = threading.Event()
    report = report_of(flags="--seconds 0.05 --warmup 0.05 --timeout 0.01")
    try:
        measure(report, lambda *_: release.wait(30), Load(2))
    finally:
        release.set()
    [measured] = report.results
    assert (measured.calls, measured.meets(1e9)) == (0, False)
    assert measured.unfinished > 0


def test_one_error_in_the_warmup_does_not_end_the_run():
    outcomes = [ValueError("by chance")]

    def send(_, timing):
        if outcomes:
            raise outcomes.pop()
        timing.update(TIMING)

    measured = measure(report_of(flags="--seconds 0.01 --warmup 0.01"), send, Load(1, rate=1))
    assert (measured.calls, measured.errors) == (1, 0)
