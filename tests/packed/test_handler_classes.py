"""A handler beside other classes, or given as a class."""

import importlib
import linecache
import re
import runpy
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
import torch

from tensorferry import Error, TensorHandler, load
from tensorferry.archive.classes import add_handler_class
from tensorferry.archive.classes.excerpt import excerpt
from tensorferry.archive.stage import Stage
from tensorferry.hosts.local import LocalModel

X = torch.arange(4.0).reshape(1, 4)

CROWDED = """
import collections, torch, tensorferry

Pair = collections.namedtuple("Pair", "low high")

class Double(torch.nn.Module):
    def forward(self, x): return x * 2

class Base(tensorferry.TensorHandler):
    def finish(self, output, value): return self.pick(Pair(output.min(), output.max()))

class High(Base):
    def pick(self, pair): return pair.high
"""
LOW = "class Low(Base):\n    def pick(self, pair): return pair.low - 1\n"


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_helpers_and_the_model_may_stand_in_the_handlers_file(pack):
    Path("all.py").write_text(CROWDED)
    archive = pack("all.py", handler="all.py", examples=[X])
    assert load(archive).predict(X) == 6


def test_one_of_several_handlers_is_named():
    Path("all.py").write_text(CROWDED + LOW)
    with pytest.raises(Error, match=r"got High, Low; name one as all\.py:CLASS"):
        load("all.py", model="all.py")
    assert load("all.py:Low", model=torch.nn.ReLU(), examples=[X]).predict(X) == -1
    with pytest.raises(Error, match=r"all\.py has no handler Lower"):
        load("all.py:Lower")


def test_a_handle_function_is_still_the_handler():
    Path("old.py").write_text(CROWDED + "def handle(data, _): return [tensorferry.encode('old')]")
    assert load("old.py").predict(X) == "old"


def test_the_handler_is_of_the_users_own_class():
    own = "    def __init__(self): super(self.__class__, self).__init__()\n"
    Path("all.py").write_text(CROWDED + own)
    assert load("all.py", model="all.py").predict(X) == 6


def staged(kind, *extra_files):
    """What `pack` would serve, without its processes."""
    Path("work").mkdir()
    stage = Stage(Path("work").resolve())
    for path in extra_files:
        stage.add_extra(Path(path))
    stage.add_class(Path("all.py"), None)
    add_handler_class(stage, kind)
    return LocalModel(stage.files, None, stage.make_unpacked("m", "1.0"), lambda: None)


@pytest.mark.parametrize("extra_files", [[], ["shop"]])
def test_a_class_from_a_module(monkeypatch, tmp_path, extra_files):
    Path("all.py").write_text(CROWDED)
    Path("shop").mkdir()
    Path("shop/__init__.py").touch()
    Path("shop/serving.py").write_text(("from . import *" if extra_files else "") + CROWDED + LOW)
    monkeypatch.syspath_prepend(tmp_path)
    kind = importlib.import_module("shop.serving").Low
    try:
        assert staged(kind, *extra_files).predict(X) == -1
    finally:
        del sys.modules["shop"], sys.modules["shop.serving"]


def test_the_plain_handler_as_a_class():
    Path("all.py").write_text(CROWDED)
    assert torch.equal(staged(TensorHandler).predict(X), X * 2)


SCRIPT = """
import dataclasses, enum, functools, logging, re, xml.sax.saxutils
import numpy as np, torch, tensorferry
from tensorferry import Spec
from torch.nn.functional import relu
from typing import Optional

open("runs.txt", "a").write("trained")
MEAN, SCALE, WORD, log = torch.ones(4), np.float32(2), re.compile("[a-z<]+"), logging.getLogger("m")
INPUTS = {"x": Spec(torch.float32, ("batch", 4))}

class Side(enum.Enum):
    LEFT = "a<b c"

@dataclasses.dataclass(frozen=True)
class Options:
    side: Side
    shift: Optional[int] = None

OPTIONS = Options(Side.LEFT, 10)

@functools.cache
def words():
    log.info("splitting")
    return [xml.sax.saxutils.escape(word) for word in WORD.findall(OPTIONS.side.value)]

class Base(tensorferry.TensorHandler):
    def finish(self, output, value):
        return output + OPTIONS.shift, words(), isinstance(self, Mine)

class Mine(Base):
    inputs = INPUTS
    def prepare(self, value):
        return relu(value - MEAN) * SCALE

SCALE = np.float32(3)
archive = tensorferry.pack(torch.jit.script(torch.nn.Identity()), name="m", handler=Mine)
"""


def test_a_class_in_the_running_script():
    Path("train.py").write_text(SCRIPT)
    archive = runpy.run_path("train.py", run_name="__main__")["archive"]
    output, *rest = load(archive).predict(X)
    assert (output.tolist(), rest) == ([[10, 10, 13, 16]], [["a&lt;b", "c"], True])
    with zipfile.ZipFile(archive) as contents:
        assert b"trained" not in contents.read("packed_handler.py")


@pytest.fixture
def notebook(monkeypatch):
    """Runs cells as IPython does, and gives the last one's class H as a worker would get it."""

    def run(*cells):
        scope = {"__name__": "__main__", "_ih": []}
        for number, cell in enumerate(map(textwrap.dedent, ["import torch, tensorferry", *cells])):
            name, lines = f"<ipython-input-{number}>", cell.splitlines(keepends=True)
            monkeypatch.setitem(linecache.cache, name, (len(cell), None, lines, name))
            monkeypatch.setitem(sys.modules, "__main__", module := type(sys)("__main__"))
            scope["_ih"].append(cell)
            exec(compile(cell, name, "exec"), scope)
            vars(module).update(scope)
        Path("copy_of_h.py").write_text(excerpt(scope["H"]))
        return load("copy_of_h.py:H")

    return run


def handler(body):
    return f"class H(tensorferry.TensorHandler):\n    def load(self, _): pass\n    {body}\n"


def test_a_notebooks_latest_cells_count(notebook):
    model = notebook(
        "class Limits: top = 1",
        handler("def forward(self, x): return 'the old one'"),
        "class Limits: top = 2",
        handler("def forward(self, x): return clip(x)"),
        "def clip(x): return x.clamp(max=Limits.top)",
    )
    assert model.predict(X).tolist() == [[0, 1, 2, 2]]


def test_a_class_from_a_function(notebook):
    inner = textwrap.indent(handler("def forward(self, x): return x + n"), "    ")
    assert notebook(f"def make(n):\n{inner}    return H", "H = make(5)").predict(1) == 6


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([handler("top = 1"), "H.top = 2"], r"H\.top is not what its source gives"),
        (["n = 1", handler("def forward(self, x, k=n): ..."), "n = 2"], r"H\.forward is not what"),
        (["net = torch.nn.ReLU()", handler("def forward(self, x): net(x)")], '"net", whose ReLU'),
        (["H = type('H', (tensorferry.TensorHandler,), {})"], "cannot find the source of H"),
    ],
)
def test_what_source_cannot_carry_is_refused(notebook, cells, cause):
    with pytest.raises(Error, match=cause):
        notebook(*cells)


def test_load_shows_the_runners_warnings(capsys):
    training = torch.jit.trace(torch.nn.Dropout().train(), X, check_trace=False)
    load(TensorHandler, model=training, examples=[X])
    assert re.search(r"(?m)^warning: .*eval\(\)", capsys.readouterr().err)
