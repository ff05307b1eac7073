import textwrap

import pytest
import torch
import yaml

from benchmarks.loader import Worker
from tensorferry import encode
from tensorferry.runner.batching import sizes
from tensorferry.wire.signature import signature_from_plain
from tests.handler.asking import ask
from tests.paths import PROBE
from tests.unseen import unseen


@pytest.fixture
def probe(tmp_path):
    return Worker(tmp_path, PROBE)


@pytest.fixture
def subclass(tmp_path):
    """Loads a TensorHandler with the given class body."""

    def load(body, settings=None, **options):
        source = "import torch, tensorferry\nfrom tensorferry import Spec\n"
        source += "class Handler(tensorferry.TensorHandler):\n    def load(self, model_dir): pass\n"
        (tmp_path / "source.py").write_text(source + textwrap.indent(textwrap.dedent(body), "    "))
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"tensorferry": settings}))
        return Worker(tmp_path, tmp_path / "source.py", configFile="config.yaml", **options)

    return load


@pytest.fixture
def serving(subclass, tmp_path, monkeypatch):
    """Loads a handler around a live model.

    `worker.passes` has the arguments of each later pass, and `worker.trials` those of each pass
    that only examines a new size.
    """

    def load(model, *examples, body="", batch=8, examines_at_once=True, **settings):
        if examines_at_once:  # or a long input would pass a test just by running alone
            monkeypatch.setattr(sizes, "_PASSES_IN_A_TRIAL", 0)
        monkeypatch.setattr(torch, "model_under_test", model, raising=False)
        for stale in tmp_path.glob("example-*"):
            stale.unlink()
        for number, example in enumerate(examples, 1):
            (tmp_path / f"example-{number}.safetensors").write_bytes(encode(example))
        body = "def load(self, model_dir): return torch.model_under_test\n" + textwrap.dedent(body)
        worker = subclass(body, settings, batch=batch)
        passes = worker.passes = unseen([])
        trials = worker.trials = unseen([])
        forward = worker.handler.forward

        def counted(*args, **kwargs):
            is_trial = not torch._C._get_graph_executor_optimize()
            (trials if is_trial else passes).append((*args, *kwargs.values()))
            return forward(*args, **kwargs)

        worker.handler.forward = counted
        worker.notes = "\n".join(worker.runner.notes)
        worker.signature = signature_from_plain(ask(worker, None, ask="signature")[0])
        return worker

    return load
