"""One real server, which the tests change. Each leaves it with the models that it found."""

import pytest

from benchmarks.archiver import archive
from tensorferry import cgroups, serve
from tests.paths import PROBE


@pytest.fixture(scope="package")
def archives(tmp_path_factory):
    """The probe, by version."""
    store = tmp_path_factory.mktemp("store")
    return {version: archive(store, "probe", PROBE, version) for version in ("1.0", "2.0", "10.0")}


@pytest.fixture(scope="package")
def server(archives):
    """It has two cores to share out. Its management API can register any of `archives`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cgroups, "usable_cores", lambda: 2)
        patch.delenv("OMP_NUM_THREADS", raising=False)
        running = serve(archives["1.0"], settings={"model_store": archives["1.0"].parent})
    with running:
        yield running


@pytest.fixture
def client(server):
    with server.client(retries=0) as connected:
        yield connected
