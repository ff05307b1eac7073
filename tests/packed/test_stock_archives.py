"""Archives whose handlers know nothing of `serve`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry
from benchmarks.archiver import archive
from tests.paths import ROOT, TEST_HANDLERS
from tests.served.helpers import curl
from tests.values import assert_same

SEQUENCES = "sequenceBatching: true\nmaxNumSequence: 4\nsequenceMaxIdleMSec: 60000\n"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("stock")
    (store / "sequences.yaml").write_text(SEQUENCES)
    (store / "batched.yaml").write_text("batchSize: 3\nmaxBatchDelay: 20000\n")
    return store


@pytest.fixture(scope="module")
def server(store):
    archives = [
        archive(store, name, TEST_HANDLERS / f"{name}.py", config_file=store / config)
        for name, config in [("running_total", "sequences.yaml"), ("moving_over", "batched.yaml")]
    ]
    with tensorferry.serve(*archives, timeout=60) as running:
        assert running.engine == "torchserve"  # as only it has sequence batching
        yield running


@pytest.fixture(scope="module")
def native(store):
    config = store / "batched.yaml"
    path = archive(store, "moving_over", TEST_HANDLERS / "moving_over.py", "2", config_file=config)
    with tensorferry.serve(path, engine="native", timeout=60) as running:
        yield running


def test_they_start_without_a_traceback_and_a_stateful_one_keeps_its_state(server):
    def add(sequence, number):
        body = ["-H", "Content-Type: text/plain", "-d", number]
        return curl(server, "running_total", "-H", f"ts_request_sequence_id: {sequence}", *body)[2]

    assert [add("a", "1"), add("a", "2")] == [b"1", b"3"]
    assert "Traceback" not in server.log()
    assert "Exception" not in server.log()


@pytest.mark.parametrize("fixture", ["server", "native"])
def test_old_and_new_callers_share_a_batch(request, fixture):
    server = request.getfixturevalue(fixture)
    with ThreadPoolExecutor() as pool, server.client() as client:
        old = pool.submit(curl, server, "moving_over", "-F", "data=1 2")
        by_header = pool.submit(
            curl, server, "moving_over", "-F", "data=3 4", "-H", "tensorferry: 1"
        )
        new = client.predict("moving_over", fields={"data": "5 6", "tensorferry": "1"})
    assert json.loads(old.result()[2]) == [1, 2]
    assert_same(tensorferry.decode(by_header.result()[2]), torch.tensor([3.0, 4.0]))
    assert_same(new, torch.tensor([5.0, 6.0]))


def test_the_docs_show_that_postprocess():
    hook = (TEST_HANDLERS / "moving_over.py").read_text().partition("def postprocess")[2]
    assert hook in (ROOT / "docs" / "recipes" / "from-torchserve.md").read_text()


def test_a_broken_one_gives_its_error(store):
    (store / "bad.py").write_text("def handle(data, context):\n    raise KeyError('capacity')")
    broken = archive(store, "bad", store / "bad.py", config_file=store / "sequences.yaml")
    with pytest.raises(tensorferry.Error, match="failed to load: KeyError: 'capacity'"):
        tensorferry.serve(broken, timeout=60)
