import textwrap

import pytest

from benchmarks.loader import Worker
from tests.paths import PROBE


@pytest.fixture
def probe(tmp_path):
    return Worker(tmp_path, PROBE)


@pytest.fixture
def subclass(tmp_path):
    """Loads a TensorHandler with the given class body."""

    def load(body, **options):
        source = "import torch, tensorferry\nclass Handler(tensorferry.TensorHandler):\n"
        source += "    def load(self, model_dir): pass\n"
        (tmp_path / "source.py").write_text(source + textwrap.indent(textwrap.dedent(body), "    "))
        return Worker(tmp_path, tmp_path / "source.py", **options)

    return load
