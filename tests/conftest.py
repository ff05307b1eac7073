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


# Folders and files in five parts that run side by side. The rest, which includes all that uses
# TorchServe's usual ports, is the fifth.
PARTS = {
    "first": ["served", "client"],
    "second": ["direct", "cpp", "wire", "formats", "test_release", "test_release_code"],
    "third": ["handler", "batching", "test_formats", "test_pretrained", "test_worked_handlers"],
    "fourth": ["managed", "bench"],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    part_of = {name: part for part, names in PARTS.items() for name in names}
    for item in items:
        part = part_of.get(item.path.parent.name) or part_of.get(item.path.stem, "fifth")
        item.add_marker(pytest.mark.xdist_group(part))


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
