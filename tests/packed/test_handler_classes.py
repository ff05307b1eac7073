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
from tensorferry.worker.local import LocalModel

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


def test_a_handler_file_with_an_upper_case_suffix_is_not_taken_for_an_archive():
    Path("all.PY").write_text(CROWDED)
    with pytest.raises(Error, match=r"a handler's \.py file or its class, got \"all\.PY\""):
        load("all.PY")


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


SCALING = """
import tensorferry, tuning
from tuning import TABLE
SHIFT = 0
class Base(tensorferry.TensorHandler):
    k = 1
class Scale(Base):
    def finish(self, output, value): return output * self.k * tuning.GAIN + SHIFT + TABLE[0]
"""


@pytest.fixture
def scaling(monkeypatch, tmp_path):
    Path("all.py").write_text(CROWDED)
    Path("tuning.py").write_text("GAIN, TABLE = 1, [0]")
    Path("scaling.py").write_text(SCALING)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("scaling")
    del sys.modules["scaling"], sys.modules["tuning"]


@pytest.mark.parametrize("path", ["Scale.k", "Base.k", "SHIFT", "tuning.GAIN", "TABLE[0]"])
def test_a_module_that_was_changed_since_its_import_is_refused(scaling, path):
    exec(f"{path} = 5", vars(scaling))
    part = path.removesuffix("[0]").rpartition(".")[2]
    with pytest.raises(Error, match=rf"{part} is not what its file gives.*scaling.py:Scale"):
        staged(scaling.Scale, "tuning.py")


def test_a_module_that_is_as_on_disk_is_packed(scaling, capsys):
    assert torch.equal(staged(scaling.Scale, "tuning.py").predict(X), X * 2)
    assert "as it is on disk" not in capsys.readouterr().err


def test_a_changed_base_class_from_a_module_is_refused(scaling, notebook):
    with pytest.raises(Error, match=r"Scale\.k is not what"):
        notebook("from scaling import Scale\nScale.k = 5", "class H(Scale): pass")


def test_a_module_that_cannot_run_twice_gets_a_warning(scaling, capsys):
    Path("scaling.py").write_text(SCALING + "open('once', 'x').close()")
    importlib.reload(scaling)
    add_handler_class(Stage(Path.cwd()), scaling.Scale)
    assert "a worker gets scaling.py as it is on disk" in capsys.readouterr().err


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


IMPORTS = "import argparse, collections, functools, typing\nfrom torch import nn"
TWICE = "def twice(f):\n    def both(x): return f(x) * 2\n    return both\n"
WRAPS = TWICE.replace("    def both", "    @functools.wraps(f)\n    def both")
DISPATCH = "@functools.singledispatch\ndef f(x): return x\n"
CALLS_F = handler("def forward(self, x): return f(x)")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("from torch.nn.functional import gelu as f", torch.nn.functional.gelu(X)),
        ("from torch.nn.functional import logsigmoid as f", torch.nn.functional.logsigmoid(X)),
        ("n = 3\nf = lambda x: x * n", X * 3),
        ("g, f = lambda x: x - 1, lambda x: 1 - g(x)", 2 - X),
        ("d = collections.OrderedDict(a=1, b=2)\ndef f(x): return x + d.popitem(False)[1]", X + 1),
        ("d = collections.defaultdict(lambda: 4)\ndef f(x): return x + d['a']", X + 4),
        (
            "P = collections.namedtuple('Q', 'b', defaults=[2])\ndef f(x): return x + P().b",
            X + 2,
        ),
        ("Box = typing.Optional[typing.List[float]]\ndef f(x: Box): return x", X),
        ("args = argparse.Namespace(n=3)\ndef f(x): return x + args.n", X + 3),
        ("f = functools.partial(torch.clamp, max=1)", X.clamp(max=1)),
        (f"{TWICE}@twice\n@twice\ndef f(x): return x + 1", (X + 1) * 4),
        (f"{WRAPS}@twice\n@torch.no_grad()\ndef f(x): return x + 1", (X + 1) * 2),
        (f"{DISPATCH}f(1)", X),
        ("class K: act = nn.LeakyReLU(0.5)\ndef f(x): return K.act(-x)", X * -0.5),
    ],
)
def test_a_scripts_ordinary_variables(notebook, cell, expected):
    assert torch.equal(notebook(IMPORTS, cell, CALLS_F).predict(X), expected)


@pytest.mark.parametrize(
    ("cells", "path"),
    [
        (["n = 0.1", handler("act = nn.LeakyReLU(n)"), "n = 0.9"], "H.act"),
        ([handler("act = nn.LeakyReLU(0.1)"), "H.act = nn.LeakyReLU(0.5)"], "H.act"),
        ([handler("head = nn.Linear(2, 2)")], "H.head"),
        ([handler("class Config: top = 1"), "H.Config.top = 9"], "H.Config.top"),
        ([handler("g = lambda _, x: x + 1"), "H.g = lambda _, x: x - 1"], "H.g"),
        ([WRAPS, "def f(x): return x", "f = twice(f)", CALLS_F], "f"),
        ([TWICE, "@twice\ndef f(x): return x", "f = twice(f)", CALLS_F], "f"),
        ([DISPATCH, "@f.register(int)\ndef _(x): return 0", CALLS_F], "f"),
        (["def f(x): return x * f.k", "f.k = 3", CALLS_F], "f"),
    ],
)
def test_what_differs_from_its_source_is_refused(notebook, cells, path):
    with pytest.raises(Error, match=f"^{path} is not what its source gives"):
        notebook(IMPORTS, *cells)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([handler("top = 1"), "H.top = 2"], r"H\.top is not what its source gives"),
        (["n = 1", handler("def forward(self, x, k=n): ..."), "n = 2"], r"H\.forward is not what"),
        (["net = torch.nn.ReLU()", handler("def forward(self, x): net(x)")], '"net", whose ReLU'),
        (["f = eval('lambda x: x')", CALLS_F], '"f", whose <lambda> .* with a def'),
        ([IMPORTS, WRAPS, "f = twice(nn.functional.relu)", CALLS_F], "whose relu .* with a def"),
        (["f = [iter([])]", CALLS_F], "whose list_iterator .* load hook. Or"),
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
