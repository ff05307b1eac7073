"""A local Ray, for what is its own. tests/served has what it shares with the other engines."""

import os
import shutil
from pathlib import Path

import pytest

import tensorferry
from benchmarks.archiver import archive
from tests.paths import PROBE, ROOT, TEST_HANDLERS

KEY = "the-operators-own-key"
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


def attempts_to_leave():
    """This namespace has no way out, and the kernel counts each connection that looks for one."""
    names, values = Path("/proc/net/snmp").read_text().splitlines()[:2]
    counts = dict(zip(names.split(), values.split(), strict=True))
    counts |= dict(map(str.split, Path("/proc/net/snmp6").read_text().splitlines()))
    return int(counts["OutNoRoutes"]) + int(counts["Ip6OutNoRoutes"])


@pytest.fixture(scope="package")
def attempts_before_ray():
    return attempts_to_leave()


@pytest.fixture(scope="package")
def key_file(store):
    (store / "key").write_text(KEY)
    return store / "key"


@pytest.fixture(scope="package")
def ray(archives, key_file, attempts_before_ray):
    """With no Java to be found."""
    folders = os.environ["PATH"].split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if not shutil.which("java", path=folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", path)
        patch.delenv("ORT_DISABLE_TELEMETRY")  # the replicas have to see to that themselves
        patch.delenv("JAVA_HOME", raising=False)
        assert shutil.which("java") is None
        server = tensorferry.serve(*archives, settings=SETTINGS, engine="ray", key=key_file)
    with server:
        yield server


@pytest.fixture
def client(ray):
    with ray.client(retries=0, timeout=120) as connected:
        yield connected
