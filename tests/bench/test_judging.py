"""What bench concludes from its figures."""

import dataclasses
import shlex
import threading
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tensorferry.bench import choice
from tensorferry.bench.load import Meter
from tensorferry.bench.options import Options
from tensorferry.bench.progress import Progress
from tensorferry.bench.report import findings, svg, text
from tensorferry.bench.report.contents import Report
from tensorferry.bench.results import Cause, Load, Result, Settings
from tensorferry.bench.tally import Tally
from tensorferry.cli import main

TIMING = {"direct": True, "shared_memory": False, "forward": 0.001}


def result(workers=1, size=1, speed=100, p99=10, **others):
    usual = Result(
        load=Load(4),
        settings=Settings(workers, size),
        seconds=1,
        calls=speed,
        calls_per_second=speed,
        latency_ms=dict.fromkeys(["p50", "p90", "p99", "mean", "max"], p99),
        parts_ms={"forward": p99},
        batch_sizes={size: speed},
        paths={"direct": speed},
        causes=[],
        unsent=0,
        held_back=0,
        has_growing_backlog=False,
        unfinished=0,
        own_cores=0.1,
        is_complete=True,
    )
    return dataclasses.replace(usual, **others)


def report_of(*results):
    options = Options("my pose.mar", [], {}, 1, 0, p99=20, archive=Path("my pose.mar"))
    return Report(options, "<pose>", "1.0", results=list(results))


def test_percentiles_are_latencies_of_real_calls():
    tally = Tally()
    for ms in range(200, 0, -1):
        tally.add(ms / 1000, 0, TIMING)
    expected = {"p50": 100, "p90": 180, "p99": 198, "mean": 100.5, "max": 200}
    assert tally.latency_ms() == pytest.approx(expected)
    assert tally.parts_ms() == pytest.approx({"forward": 1, "transfer": 99.5})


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
    tally = Tally()
    for latency in ms:
        tally.add(latency / 1000, 0, TIMING)
    assert tally.has_growing_backlog(3) == grows


def test_ever_new_errors_take_bounded_room():
    tally = Tally()
    for count in range(100):
        tally.add_error(ValueError("x" * count))
    assert len(tally.causes()) == 21
    assert sum(cause.calls for cause in tally.causes()) == 100


@pytest.mark.parametrize(
    ("rival", "wins"),
    [
        (result(2, 1, 150), True),
        (result(1, 8, 150), True),
        (result(2, 1, 103), False),
        (result(2, 1, 150, p99=21), False),
        (result(2, 1, 150, causes=[Cause("Timeout", "", 1)]), False),
        (result(2, 1, 150, is_complete=False), False),
        (result(2, 1, 150, load=Load(64, 1000), unsent=850), False),
        (result(2, 1, 150, load=Load(64, 160), has_growing_backlog=True), False),
        (result(1, 8, 150, batch_sizes={1: 150}), False),
    ],
)
def test_what_beats_the_cheapest_settings(rival, wins):
    assert choice.best([result(), rival], 20) == (rival if wins else result())


def test_a_winner_that_misses_the_second_time_is_dropped():
    assert choice.best([result(), result(2, 1, 150), result(2, 1, 150, p99=30)], 20) == result()


def test_a_smaller_batch_size_stands_in_only_at_a_load_that_it_held():
    light = result(2, 8, 316, load=Load(8), batch_sizes={4: 316})
    heavy = result(2, 8, 500, p99=30, load=Load(16))
    larger = result(2, 16, 556, load=Load(16), batch_sizes={8: 556})
    assert choice.best([light, heavy, larger], 20) == larger
    held = result(2, 8, 500, load=Load(16))
    assert choice.best([light, held, larger], 20) == held


@pytest.mark.parametrize("install", [False, True])
def test_the_commands_that_it_prints_are_real(tmp_path, monkeypatch, install):
    monkeypatch.chdir(tmp_path)
    Path("my pose.mar").touch()
    report = report_of(result(), result(2, 8, 300))
    report.options = dataclasses.replace(report.options, install_requirements=install)
    lines = text.page(report, "ascii").splitlines()
    assert all(map(str.isascii, lines))
    for line, expected in zip(lines[-2:], ["serve", "deploy"]):
        _, name, *words = shlex.split(line)
        given = main.commands[name].make_context(name, words).params
        assert (name, given["workers"], given["batch_size"]) == (expected, 2, 8)
        assert given["install_requirements"] == install


@pytest.mark.parametrize("p99", [0.001, 20, 1e7])
def test_the_chart_keeps_its_points_in_the_picture(p99):
    picture = ElementTree.fromstring(svg.chart(report_of(result(p99=p99), result(2, speed=1))))
    points = picture.findall("{*}circle")
    assert len(points) >= 2
    for point in points:
        assert 0 < float(point.get("cx")) < float(picture.get("width"))
        assert 0 < float(point.get("cy")) < float(picture.get("height"))


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({}, None),
        ({"own_cores": 0.95}, "cpu"),
        ({"parts_ms": {"late": 8, "forward": 2}}, "timing"),
        ({"parts_ms": {"late": 8, "forward": 2}, "held_back": 90}, "callers"),
        ({"parts_ms": {"late": 5, "queue": 4, "forward": 1}, "held_back": 90}, None),
    ],
)
def test_it_says_when_it_is_the_bottleneck(facts, cause):
    measured = result(**facts)
    assert findings.bottleneck(measured) == cause
    assert any("bench itself" in n for n in findings.notes(report_of(measured))) == bool(cause)


def test_a_call_that_ignores_its_timeout_is_left_behind():
    release = threading.Event()
    meter = Meter(0.05, 0.05, Progress(), results := [])
    try:
        meter.measure(lambda *_: release.wait(30), Load(2), timeout=0.01)
    finally:
        release.set()
    [measured] = results
    assert (measured.calls, measured.meets(1e9)) == (0, False)
    assert measured.unfinished > 0


def test_one_error_in_the_warmup_does_not_end_the_run():
    outcomes = [ValueError("by chance")]

    def send(_, timing):
        if outcomes:
            raise outcomes.pop()
        timing.update(TIMING)

    measured = Meter(0.01, 0.01, Progress(), []).measure(send, Load(1, rate=1), timeout=60)
    assert (measured.calls, measured.errors) == (1, 0)
