"""The metrics endpoint, as prometheus_client's parser and promtool read it."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tensorferry import InvalidInput
from tests.native.helpers import busy, manage
from tests.served.helpers import eventually, http, key_of

needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool") and "TENSORFERRY_REQUIRE_PROMTOOL" not in os.environ,
    reason="needs promtool, from the package prometheus",
)


def scraped(server, query=""):
    status, _, body = http(f"{server.metrics_address}/metrics{query}", "")
    assert status == 200, body
    return body.decode()


def families(server, query=""):
    found = list(text_string_to_metric_families(scraped(server, query)))
    by_name = {family.name: family for family in found}
    assert len(by_name) == len(found)
    return by_name


def values(server, name, query="", **labels):
    every = (sample for family in families(server, query).values() for sample in family.samples)
    return [s.value for s in every if s.name == name and labels.items() <= s.labels.items()]


def measure(server):
    with server.client() as client:
        client.predict("texts", ["measure"])


def test_each_protocol_counts_under_its_version(server):
    def counts():
        old = {"ModelName": "texts", "ModelVersion": "1.0"}
        timed = "tensorferry_request_seconds_count"
        return [
            *(sum(values(server, timed, Path=path, **old)) for path in ("direct", "grpc", "http")),
            *values(server, "tensorferry_errors_total", Code="InvalidInput", **old),
            *values(server, "ts_inference_requests_total", model_name="texts", model_version="1.0"),
            *values(server, "Requests4XX"),
            *values(server, "tensorferry_errors_total", Code="InvalidInput", ModelVersion="2.0"),
        ]

    before = counts()
    for direct in (True, False):
        with server.client(direct=direct) as client, pytest.raises(InvalidInput):
            client.predict("texts", ["fail"], version="1.0")
    url = f"{server.http_address}/predictions/texts/1.0"
    assert http(url, key_of(server), b"fail", "text/plain")[0] == 400
    assert [now - then for now, then in zip(counts(), before)] == [1, 1, 1, 3, 3, 3, 0]


def test_requests_that_reach_no_model_count_as_on_torchserve(server):
    [before] = values(server, "Requests4XX")
    http(f"{server.http_address}/predictions/texts", "wrong", b"x")
    http(f"{server.http_address}/predictions/nothing", key_of(server), b"x")
    assert values(server, "Requests4XX") == [before + 2]
    assert "nothing" not in scraped(server)


def test_each_family_has_its_type(server):
    types = {name: family.type for name, family in families(server).items()}
    assert types["tensorferry_request_seconds"] == types["tensorferry_queue_seconds"] == "histogram"
    assert types["tensorferry_errors"] == "counter"
    assert types["tensorferry_workers"] == types["tensorferry_queued_requests"] == "gauge"
    assert {"Requests2XX", "Requests5XX", "ts_queue_latency_microseconds"} <= types.keys()
    assert list(families(server, "?name[]=tensorferry_workers")) == ["tensorferry_workers"]


def test_the_gauges_follow_the_queue_and_the_workers(server):
    def load():
        gauges = [("queued_requests", {}), ("running_requests", {})]
        gauges += [("workers", {"State": state}) for state in ("busy", "idle")]
        found = (
            values(server, f"tensorferry_{g}", ModelName="probe", **more) for g, more in gauges
        )
        return [value for [value] in found]

    with server.client() as client, ThreadPoolExecutor(2) as pool, busy(server):
        for _ in range(2):
            pool.submit(client.predict, "probe", ("echo", 1))
        assert eventually(lambda: load() == [2, 1, 1, 0]), load()
    assert eventually(lambda: load() == [0, 0, 0, 1]), load()
    manage(server, "models/probe?min_worker=0&max_worker=0&synchronous=true")
    try:
        assert load() == [0, 0, 0, 0]
    finally:
        manage(server, "models/probe?min_worker=1&synchronous=true")


def test_a_handlers_metrics_are_kept_and_cannot_spoil_the_rest(server):
    measure(server)
    [cups] = values(server, "CupsPoured", TeaKind='a,"b"')
    assert cups >= 2
    assert sum(values(server, "cups_poured_total", "?style=standard", tea_kind='a,"b"')) == cups
    assert len(values(server, "pots_full")) == 1
    assert max(values(server, "tensorferry_workers")) == 1


def test_only_the_standard_style_tells_a_handlers_versions_apart(server):
    def cups():
        each = ({"model_version": version} for version in ("1.0", "2.0"))
        return [sum(values(server, "cups_poured_total", "?style=standard", **one)) for one in each]

    before = cups()
    with server.client() as client:
        for version in ("1.0", "2.0", "2.0"):
            client.predict("texts", ["measure"], version=version)
    assert cups() == [before[0] + 2, before[1] + 4]
    assert values(server, "CupsPoured") == [sum(cups())]
    assert len(values(server, "prediction_time", "?style=standard", model_name="texts")) == 2
    labels = families(server)["PredictionTime"].samples[0].labels
    assert labels.keys() == {"ModelName", "Level", "Hostname"}


def promtool(text):
    run = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    return run.returncode, (run.stdout + run.stderr).splitlines()


@needs_promtool
def test_promtool_passes_the_standard_style(server):
    measure(server)
    assert promtool(scraped(server, "?style=standard")) == (0, [])


@needs_promtool
def test_promtool_objects_only_to_the_spelling_of_the_older_names(server):
    measure(server)
    status, remarks = promtool(scraped(server))
    assert status == 3  # for remarks; text that cannot be parsed gives 1
    allowed = r"\S+ .* not 'camelCase'|ts_\w+_microseconds use base unit .*"
    assert [remark for remark in remarks if not re.fullmatch(allowed, remark)] == []
