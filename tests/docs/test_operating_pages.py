"""The pages for those who run a server, followed as they are written."""

import ast
import json
import os
import re
import shutil
import subprocess

import pytest

from benchmarks.archiver import archive
from tests.callers.test_metrics import needs_promtool
from tests.docs import follow as follower
from tests.native.test_balancers import find_haproxy
from tests.paths import ROOT

HEATMAPS = "torch.Size([1, 17, 80, 64])"
SERVE = "tensorferry serve model_store"
POSE = '{ModelName="pose"}'

# Writes the spans of the page's call to a file.
COLLECTOR = """
import json, pathlib, time
from tests.following.collector import Collector, attributes
collector = Collector(4318)
pathlib.Path("listening").touch()
while not any(span.name == "predict scorer" for span in collector.spans()):
    time.sleep(0.05)
call, children = collector.call("order-771")
spans = {span.name: attributes(span) for span in [call, *children.values()]}
pathlib.Path("spans").write_text(json.dumps(spans))
"""


@pytest.fixture(scope="module")
def pose(tmp_path_factory, pose_file):
    handler = ROOT / "handlers" / "tensor_handler.py"
    return archive(tmp_path_factory.mktemp("store"), "pose", handler, serialized_file=pose_file)


@pytest.fixture
def store(pose, tmp_path):
    (tmp_path / "model_store").mkdir()
    shutil.copy(pose, tmp_path / "model_store" / "pose.mar")


def workers_in(status):
    """For each version in the table that `status` has printed."""
    return re.findall(r"(?m)^(\w+) +([\d.]+(?: \(default\))?) +(\d+/\d+)", status)


def test_serving(follow, store):
    said = follow("docs/serving.md")
    assert "gRPC on 127.0.0.1:7070, HTTP on http://127.0.0.1:8080" in said(SERVE)
    assert HEATMAPS in said("tensorferry.serve(")


def test_servers_that_start_together_choose_different_ports(follow, store):
    both = """
        for log in one two; do
            command tensorferry serve model_store --state-file /dev/null >$log 2>&1 &
        done
        until [ $(cat one two | grep -c -e ^Ready -e ^Error) = 2 ]; do sleep 0.1; done
        cat one two
    """
    [(_, printed), _] = follow(os.devnull, setup=both)
    ports = re.findall(r"Ready: gRPC on \S+:(\d+), HTTP on \S+:(\d+)", printed)
    assert len({port for pair in ports for port in pair}) == 4
    assert {"7070", "8080"} < {port for pair in ports for port in pair}
    warned = re.findall(r"port 7070 is taken, so callers have to use \S+:(\d+)", printed)
    assert warned == [port for port, _ in ports if port != "7070"]


def test_managing(follow, store, tmp_path):
    # The page's reader copies the key file from the server's host.
    key_file = "ln -s ${XDG_CACHE_HOME:-~/.cache}/tensorferry/keys/7070.json key_file.json"
    said = follow("docs/managing.md", setup=key_file)
    changes = said("deploy next")
    assert re.findall(r"pose (\S+) now gets every new call", changes) == ["2.0", "1.0"]
    assert workers_in(changes) == [("pose", "1.0 (default)", "2/2")]
    assert workers_in(said("--key-file")) == workers_in(changes)
    assert (tmp_path / "model_store" / "tensorferry-state.json").exists()


@pytest.fixture(scope="module")
def monitored(tmp_path_factory, pose):
    """The folder, and a transcript that ends with the metrics."""
    folder = tmp_path_factory.mktemp("monitoring")
    serve = f"tensorferry serve {pose} --state-file /dev/null"
    scrape = "curl --silent localhost:8082/metrics"
    return folder, follower.follow("docs/monitoring.md", folder, setup=serve, then=scrape)


def test_monitoring(monitored):
    folder, said = monitored
    page = (ROOT / "docs" / "monitoring.md").read_text()

    def names_under(heading):
        section = page.partition(f"\n## {heading}")[2].partition("\n## ")[0]
        return set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", section))))

    assert said("health pose").startswith("pose is healthy")
    assert set(ast.literal_eval(said("timing=timing"))) == names_under("One call's timing")
    assert said('order-771")') == "order-771\n"
    [log] = folder.glob("serve-*.log")
    assert "failed call request_id=order-771 model=pose" in log.read_text()
    counts = dict(re.findall(r'Outcome="(\w+)".* (\d+)', said("| grep")))
    assert counts == {"answered": "1", "failed": "1", "abandoned": "0"}
    _, scraped = said[-1]
    assert set(re.findall(r"# TYPE tensorferry_(\w+)", scraped)) == names_under("Metrics")


@needs_promtool
def test_the_monitoring_queries(monitored):
    """As if the page's two calls, of which one fails, were made every minute."""
    folder, (*_, (_, scraped)) = monitored
    [code] = (b.code for b in follower.blocks("docs/monitoring.md") if b.language == "promql")
    failing, p99 = re.findall(r"(?m)^[^#\n].*", code)
    samples = re.findall(r"(?m)^(tensorferry_.*) (\S+)$", scraped)
    series = [{"series": name, "values": f"0+{float(value):f}x9"} for name, value in samples]
    checks = [
        {"expr": query, "eval_time": "9m", "exp_samples": [{"labels": POSE, "value": value}]}
        for query, value in {failing: 0.5, f"({p99}) > bool 0": 1}.items()
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (folder / "queries.json").write_text(json.dumps({"tests": [test]}))
    subprocess.run(["promtool", "test", "rules", folder / "queries.json"], check=True)


def test_security(follow, store):
    call = "curl --silent --cacert server.pem -w '%{http_code}' https://localhost:8080"
    without_key = f"{call}/predictions/pose --data 1"
    said = follow("docs/security.md", then=without_key)
    assert "HTTP on https://" in said(SERVE)
    assert said("credentials=") == f"{HEATMAPS}\n"
    assert said(without_key).endswith("400")


@pytest.mark.ray
def test_ray(follow, store):
    said = follow("docs/ray.md")
    assert "Ray" in said("--engine ray")
    assert said("client.predict") == f"{HEATMAPS}\n"


@pytest.mark.skipif(
    not find_haproxy() and "TENSORFERRY_REQUIRE_HAPROXY" not in os.environ,
    reason="HAProxy is not installed",
)
def test_replicas_are_upgraded_and_no_call_is_lost(follow):
    said = follow("docs/recipes/replicas.md", setup="PATH=$PATH:/usr/sbin")
    answers = re.findall(r"(?m) +\d+ (.*)$", said("uniq -c"))
    assert answers == ["version 1.0", "version 2.0"]


def test_sagemakers_upload_is_served(follow, store):
    platform = """
mkdir model; tar -xzf model.tar.gz -C model
tensorferry serve model --cloud sagemaker
python -c 'import numpy; numpy.save("image", numpy.zeros((1, 3, 4, 4), "float32"))'
curl -s --fail localhost:8080/invocations -H content-type:application/x-npy \
    -H accept:application/json --data-binary @image.npy >answer.json
python -c 'import json, numpy; print(numpy.shape(json.load(open("answer.json"))))'
"""
    said = follow("docs/recipes/containers.md", then=platform)
    assert said("/invocations").endswith("(1, 17, 1, 1)\n")


def test_many_models(follow):
    printed = follow("docs/recipes/many-models.md")("tensorferry status")
    loaded = {name: workers for name, _, workers in workers_in(printed)}
    assert loaded == {"acme": "1/1", "globex": "0/0"}


def test_tracing(follow, tmp_path):
    (tmp_path / "collect.py").write_text(COLLECTOR)
    collect = f"""
export OTEL_BSP_SCHEDULE_DELAY=20
PYTHONPATH={ROOT}:$PYTHONPATH timeout 120 python collect.py & collector=$!
until [ -e listening ]; do kill -0 $collector; sleep 0.05; done
"""
    standard = "curl --silent localhost:8082/metrics?style=standard; wait $collector"
    said = follow("docs/recipes/tracing.md", setup=collect, then=standard)
    assert re.fullmatch(r"MissingValues\{.*\} 2.0\n", said("grep ^MissingValues"))
    assert re.search(r'missing_values_total\{.*model_version="1.0".*\} 2.0', said(standard))
    spans = json.loads((tmp_path / "spans").read_text())
    assert set(spans) == {"predict scorer", "queue", "prepare", "forward"}
    assert set(spans["predict scorer"]) == {"request_id", "model", "version", "protocol"}
    assert set(spans["forward"]) == {"batch_size", "pass"}
