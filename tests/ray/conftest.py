"""A local Ray, for what is its own. tests/served has what it shares with the other engines."""

import os
import shutil

import pytest

import tensorferry
from benchmarks.archiver import archive
from tests.paths import PROBE, ROOT, TEST_HANDLERS

SETTINGS = {"max_request_size": 2**22, "max_response_size": 2**23}


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="package")
def probe_archive(store):
    (store / "strict.yaml").write_text("{responseTimeout: 5, jobQueueSize: 2}")
    return archive(store, "probe", PROBE, config_file=store / "strict.yaml")


@pytest.fixture(scope="package")
def archives(store, probe_archive, pose_file):
    return [
        probe_archive,
        archive(store, "stock", TEST_HANDLERS / "stock.py", serialized_file=pose_file),
        ROOT / "tests" / "data" / "release-0.1" / "net.mar",
        ROOT / "build" / "embed.mar",  # all-MiniLM-L6-v2, which make packs while it has a network
    ]


@pytest.fixture(scope="package")
def ray(archives):
    """With no Java to be found."""
    folders = os.environ["PATH"].split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if not shutil.which("java", path=folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", path)
        patch.delenv("JAVA_HOME", raising=False)
        assert shutil.which("java") is None
        server = tensorferry.serve(*archives, settings=SETTINGS, engine="ray")
    with server:
        yield server
