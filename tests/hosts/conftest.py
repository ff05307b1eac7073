"""The same archives in this process, and on a real server of each engine."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import tensorferry
from benchmarks.archiver import archive
from tests import releases
from tests.conftest import ENGINES
from tests.paths import PROBE, TEST_HANDLERS

BATCH = 4


@pytest.fixture(scope="package")
def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2).requires_grad_(False)


@pytest.fixture(scope="package")
def archives(tmp_path_factory, linear):
    store = tmp_path_factory.mktemp("store")
    (config := store / "batched.yaml").write_text(f"batchSize: {BATCH}\nmaxBatchDelay: 50\n")
    packing = {"examples": [torch.ones(2, 3)], "config": config, "store": store}
    return {
        "probe": archive(store, "probe", PROBE, config_file=config),
        "steps": archive(store, "steps", TEST_HANDLERS / "steps.py", config_file=config),
        "careless": archive(store, "careless", TEST_HANDLERS / "careless.py", config_file=config),
        "linear": tensorferry.pack(torch.jit.script(linear), name="linear", **packing),
    }


@pytest.fixture(scope="package", params=["load", *ENGINES])
def server(request, archives, tmp_path_factory):
    """It has the stored releases' archives too. None stands for `tensorferry.load`."""
    if request.param == "load":
        yield None
        return
    samples = releases.store_for(request.param, tmp_path_factory.mktemp("releases"))
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torchserve":  # it puts this path before an archive's own copy
            patch.delenv("PYTHONPATH", raising=False)
        running = tensorferry.serve(*archives.values(), samples, engine=request.param)
    with running:
        yield running


@pytest.fixture(scope="package")
def models(server, archives):
    """By name, each with `predict`, `stream`, `signature` and `together`."""
    with contextlib.ExitStack() as stack:
        if server is None:
            found = {name: stack.enter_context(tensorferry.load(p)) for name, p in archives.items()}
            spread = map  # a local call has no batch mates
        else:
            client = stack.enter_context(server.client(retries=0))
            found = {name: served(client, name) for name in archives}
            spread = stack.enter_context(ThreadPoolExecutor(BATCH)).map
        for model in found.values():
            model.together = functools.partial(together, spread, model)
        yield SimpleNamespace(**found, has_batches=spread is not map)


def served(client, name, **options):
    methods = {m: getattr(client, m) for m in ("predict", "stream", "signature", "session")}
    return SimpleNamespace(**{m: functools.partial(f, name, **options) for m, f in methods.items()})


def together(spread, model, *values):
    """Each request's value or error, from calls that are made at once."""

    def outcome(value):
        try:
            return model.predict(value)
        except tensorferry.Error as error:
            return error

    return list(spread(outcome, values))
