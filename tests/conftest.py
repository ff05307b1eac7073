import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks import stubs
from demo.pose import network

collect_ignore = ["runtimes"]  # `make test-runtime` runs these, on an older torch

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Three parts of about equal length. Only the last uses TorchServe's usual ports."""
    parts = dict.fromkeys(["served", "client", "formats", "wire"], "first")
    parts |= dict.fromkeys(["direct", "cpp", "handler", "batching"], "second")
    for item in items:
        item.add_marker(pytest.mark.xdist_group(parts.get(item.path.parent.name, "third")))


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """TorchServe's real stubs: (messages, services)."""
    return stubs.generate(tmp_path_factory.mktemp("stubs"))


@pytest.fixture(scope="session")
def pose_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("pose") / "pose.pt"
    torch.jit.script(network()).save(path)
    return path


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
