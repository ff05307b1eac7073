import functools
import os
from pathlib import Path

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


# `make test` runs groups side by side: each folder whose tests share servers, and each other file.
FOLDERS = [
    "triton",
    "callers",
    "following",
    "native",
    "managed",
    "bench",
    "hosts",
    "sessions",
    "cpp",
    "gpu",
]
# These start servers that take the usual ports if those are free, so they are one group.
ON_USUAL_PORTS = ["test_installed", "test_serve"]
LONGEST_FIRST = [
    "served on native",
    "served on torchserve",
    "usual ports",
    "managed",
    "native",
    "docs.test_tutorial",
    "docs.test_operating_pages",
    "docs.test_model_pages",
    "packed.test_formats",
    "packed.test_pack",
    "cpp",
    "handler.test_aot",
    "packed.test_text_handlers",
    "packed.test_pretrained",
    "following",
    "callers",
    "docs.test_calling_pages",
    "docs.test_torchserve_pages",
]

ENGINES = [
    "native",
    pytest.param("torchserve", marks=pytest.mark.torchserve),
    pytest.param("ray", marks=pytest.mark.ray),
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if not runs_on_its_engine(item)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = filter(runs_on_its_engine, items)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    rank = {group: index for index, group in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: rank.get(group_of(item), len(rank)))


def group_of(item):
    folder, file = item.path.parent.name, item.path.stem
    if folder == "served":
        return f"served on {engine_of(item) or 'native'}"
    if folder in FOLDERS:
        return folder
    return "usual ports" if file in ON_USUAL_PORTS else f"{folder}.{file}"


def engine_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("engine")


def runs_on_its_engine(item):
    """A test's own marks, with those of its parameters, come before its file's."""
    marks = [mark for mark in item.own_markers if mark.name == "engines"]
    marks = marks or list(item.iter_markers("engines"))
    return not engine_of(item) or all(engine_of(item) in mark.args for mark in marks)


def pytest_runtest_setup(item):
    if not item.get_closest_marker("ray"):
        return
    if "TENSORFERRY_OFFLINE" not in os.environ:  # from scripts/offline.sh
        pytest.skip("Ray starts only in a network namespace with no way out; run make test-ray")
    assert has_no_way_out(), "this network namespace has a route"


@functools.cache  # the cluster's tests add a route to a namespace of their own
def has_no_way_out():
    return len(Path("/proc/net/route").read_text().splitlines()) <= 1


@pytest.fixture(scope="package", params=ENGINES)
def engine(request):
    """A test that uses this runs on every engine, or on those that its `engines` mark names."""
    return request.param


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
