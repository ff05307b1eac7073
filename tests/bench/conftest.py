"""One real server, whose few models each stand for several."""

import json
import signal

import pytest
import torch
from click.testing import CliRunner

import tensorferry
from benchmarks.archiver import archive
from tensorferry.cli import main
from tests.paths import PROBE, TEST_HANDLERS


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="package")
def embed_archive(store):
    example = {"ids": torch.tensor([[3, 1, 4, 1, 5]]), "mask": torch.ones(1, 5, dtype=torch.int64)}
    handler = TEST_HANDLERS / "tokens.py"
    return tensorferry.pack(
        None, name="embed", handler=handler, examples=[example], batch_size=4, store=store
    )


@pytest.fixture(scope="package")
def probe_archive(store):
    return archive(store, "probe", PROBE)


@pytest.fixture(scope="package")
def server(store, embed_archive, probe_archive):
    plain = archive(store, "plain", TEST_HANDLERS / "lengths.py")
    with tensorferry.serve(embed_archive, probe_archive, plain, timeout=300) as running:
        yield running


@pytest.fixture
def command():
    """Runs in this process, as a new one would spend seconds on importing torch."""
    before = signal.getsignal(signal.SIGTERM)
    yield lambda *words: CliRunner().invoke(
        main, ["bench", *map(str, words)], catch_exceptions=False
    )
    signal.signal(signal.SIGTERM, before)


@pytest.fixture
def bench(command, server):
    """Short runs. A later flag overrides an earlier one."""
    return lambda *words: command("--address", server.address, "--seconds", 0.3, *words)


@pytest.fixture
def report(bench):
    def run(*words, status=0):
        result = bench("--json", *words)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout)

    return run


@pytest.fixture
def asking(tmp_path):
    """A file that has the probe do something."""

    def write(action, argument=None):
        path = tmp_path / f"{action}-{len(list(tmp_path.iterdir()))}.safetensors"
        path.write_bytes(tensorferry.encode((action, argument)))
        return path

    return write
