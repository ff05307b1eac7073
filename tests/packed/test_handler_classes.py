"""A handler beside other classes, or given as a class."""

import importlib
import re
import runpy
import sys
import tempfile
import textwrap
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from tensorferry import Error, TensorHandler, load, serve
from tensorferry.archive.classes import add_handler_class
from tensorferry.archive.stage import Stage
from tensorferry.cli import main
from tensorferry.worker.handler import runner_of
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


def staged(kind, *extra_files, batch_size=1):
    """What `pack` would serve, without its processes."""
    Path("all.py").write_text(CROWDED)
    stage = Stage(Path(tempfile.mkdtemp(dir=".")).resolve())
    for path in extra_files:
        stage.add_extra(Path(path))
    stage.add_class(Path("all.py"), None)
    stage.place("config.yaml", "config-file").write_text(f"batchSize: {batch_size}")
    add_handler_class(stage, kind)
    return loaded(stage)


def loaded(stage):
    stage.add_manifest("m", "1.0")
    return LocalModel(stage.files, None, stage.copy_links(), lambda: None, lambda _: None)


@pytest.mark.parametrize("extra_files", [[], ["shop"]])
def test_a_class_from_a_module(monkeypatch, tmp_path, extra_files):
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
    assert "on disk" not in capsys.readouterr().err
    assert sys.modules["scaling"] is scaling


@pytest.mark.parametrize(
    ("file", "old", "new", "part"),
    [
        ("scaling.py", "+ SHIFT", "- SHIFT", "Scale.finish"),
        ("scaling.py", "k = 1", "k = 2", "Base.k"),
        ("tuning.py", "1, [0]", "1, [7]", "TABLE"),
    ],
)
def test_a_file_that_was_edited_since_its_import_is_refused(scaling, file, old, new, part):
    Path(file).write_text(Path(file).read_text().replace(old, new))
    with pytest.raises(Error, match=f"^{part} is not what its file gives"):
        staged(scaling.Scale, "tuning.py")


@pytest.mark.parametrize(
    "value", ["torch.rand(2)", "numpy.random.rand(2)", "torch.nn.Linear(1, 1)"]
)
def test_a_random_value_in_a_module_is_refused(scaling, value):
    Path("scaling.py").write_text(f"import numpy, torch{SCALING}    noise = {value}")
    with pytest.raises(Error, match=r"^Scale\.noise is not what its file gives"):
        staged(importlib.reload(scaling).Scale, "tuning.py")


def test_a_new_comment_or_an_unused_random_value_is_no_change(scaling):
    Path("scaling.py").write_text(f"{SCALING}import random; k = random.random()")
    importlib.reload(scaling)
    Path("scaling.py").write_text("# Scales.\n" + Path("scaling.py").read_text())
    assert torch.equal(staged(scaling.Scale, "tuning.py").predict(X), X * 2)


def test_a_changed_base_class_from_a_module_is_refused(scaling, notebook):
    with pytest.raises(Error, match=r"Scale\.k is not what"):
        notebook("from scaling import Scale\nScale.k = 5", "class H(Scale): pass")


def test_a_module_that_cannot_run_twice_gets_a_warning(scaling, capsys):
    Path("scaling.py").write_text(SCALING + "open('once', 'x').close()")
    importlib.reload(scaling)
    add_handler_class(Stage(Path.cwd()), scaling.Scale)
    assert "a worker gets the files that Scale uses as they are on disk" in capsys.readouterr().err


def test_the_plain_handler_as_a_class():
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


@pytest.fixture(scope="module")
def from_a_script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "train.py").write_text(SCRIPT)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return runpy.run_path("train.py", run_name="__main__")["archive"].resolve()


def test_a_class_in_the_running_script(from_a_script):
    archive = from_a_script
    output, *rest = load(archive).predict(X)
    assert (output.tolist(), rest) == ([[10, 10, 13, 16]], [["a&lt;b", "c"], True])
    with zipfile.ZipFile(archive) as contents:
        assert b"trained" not in contents.read("packed_handler.pkl")
        assert b"tensorferry." not in contents.read("packed_handler.pkl")  # only public names
        assert b"Copyright" in contents.read("cloudpickle/LICENSE")


@pytest.mark.engines("native", "torchserve")
def test_another_python_is_refused_before_any_bytecode_runs(from_a_script, engine):
    python = "{}.{}".format(*sys.version_info)
    shown = CliRunner().invoke(main, ["inspect", str(from_a_script)]).output
    assert f"needs Python {python}, as the handler is bytecode;" in shown
    with zipfile.ZipFile(from_a_script) as source, zipfile.ZipFile("other.mar", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.startswith(("packed_handler", "tensorferry-runtime")):
                data = data.replace(python.encode(), b"3.8")
            target.writestr(name, b"no pickle" if name.endswith(".pkl") else data)
    said = f"packed as bytecode for Python 3.8, and this is Python {python}. Serve it with"
    assert said in CliRunner().invoke(main, ["inspect", "other.mar"]).output
    with pytest.raises(Error, match=said):
        load("other.mar")
    with pytest.raises(Error, match=said):
        serve("other.mar", engine=engine)


def run_cells(*cells):
    """Runs cells as IPython does, and gives their module."""
    module = type(sys)("__main__")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", module)
        for cell in ["import torch, tensorferry", *cells]:
            exec(compile(textwrap.dedent(cell), "<ipython-input>", "exec"), vars(module))
    return module


@pytest.fixture
def notebook():
    """Gives the cells' class H as a worker would get it, whose __main__ is another."""

    def run(*cells, extra_files=()):
        module = run_cells(*cells)
        stage = Stage(Path(tempfile.mkdtemp(dir=".")).resolve())
        for path in extra_files:
            stage.add_extra(Path(path))
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "__main__", module)
            add_handler_class(stage, module.H)
        return loaded(stage)

    return run


def handler(body):
    return f"class H(tensorferry.TensorHandler):\n    def load(self, _): pass\n    {body}\n"


def test_a_modules_variable_is_the_one_that_it_changes(notebook, monkeypatch, tmp_path):
    Path("shelf.py").write_text("TABLE = {}\ndef fill(): TABLE['k'] = 5")
    monkeypatch.syspath_prepend(tmp_path)
    code = handler("def forward(self, x): fill(); return TABLE.get('k')")
    try:
        model = notebook("from shelf import TABLE, fill", code, extra_files=["shelf.py"])
    finally:
        del sys.modules["shelf"]
    assert model.predict(0) == 5


@pytest.mark.parametrize("zeros", ["torch.zeros", "__import__('numpy').zeros"])
def test_an_array_and_its_view_are_not_pickled_apart(notebook, zeros):
    code = handler("def forward(self, x): whole[0] = x; return head[0]")
    with pytest.raises(Error, match="both an array and a view of it"):
        notebook(f"whole = {zeros}(4); head = whole[:2]", code)


def test_the_note_names_a_default_and_an_objects_attributes(notebook, capsys):
    settings = "class Settings: pass\nours = Settings(); ours.password = 'a'; TOKEN = 'b'"
    notebook(settings, handler("def forward(self, x, key=TOKEN): return ours and x"))
    note = capsys.readouterr().err
    assert "forward(key=)" in note
    assert 'ours (with "password")' in note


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
        ("def f(x): return x + torch.backends.cudnn.enabled", X + 1),
        ("class K: __slots__ = ['n']\nk = K()\nk.n = 2\ndef f(x): return x + k.n", X + 2),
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


FORWARD = "def forward(self, x): return "
CACHED = "@functools.cached_property\n    def n(self): return 3"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["n = 0.5", handler(f"act = nn.LeakyReLU(n)\n    {FORWARD}self.act(-x)"), "n = 9"],
            X / -2,
        ),
        ([handler(f"top = 1\n    {FORWARD}x + self.top"), "H.top = 2"], X + 2),
        ([handler(f"class C: top = 1\n    {FORWARD}x + H.C.top"), "H.C.top = 9"], X + 9),
        ([CALLS_F, "H.forward = lambda _, x: x - 1"], X - 1),
        (["n = 1", handler("def forward(self, x, k=n): return x + k"), "n = 2"], X + 1),
        ([WRAPS, "def f(x): return x", "f = twice(f)", CALLS_F], X * 2),
        ([WRAPS, "f = twice(nn.functional.relu)", CALLS_F], X * 2),
        ([DISPATCH, "@f.register(torch.Tensor)\ndef _(x): return -x", CALLS_F], -X),
        (["def f(x): return x * f.k", "f.k = 3", CALLS_F], X * 3),
        (["f = nn.Threshold(9, 1)", CALLS_F], torch.ones(1, 4)),
        (["f = eval('lambda x: x')", CALLS_F], X),
        ([CALLS_F, "f = abs", "H = type('H', (H,), {})"], X),
        (
            [handler(f"{CACHED}\n    {FORWARD}x + self.n")],
            X + 3,
        ),
        (
            [
                "@functools.cache\ndef g(n): return n and n + g(n - 1)",
                handler(f"{FORWARD}x + g(3)"),
            ],
            X + 6,
        ),
    ],
)
def test_a_class_is_packed_as_it_is_now(notebook, cells, expected):
    assert torch.equal(notebook(IMPORTS, *cells).predict(X), expected)


def test_a_random_value_is_the_one_that_the_program_has(notebook):
    model = notebook(handler(f"head = torch.nn.Linear(4, 2)\n    {FORWARD}self.head(x)"))
    torch.manual_seed(0)
    assert torch.equal(model.predict(X), torch.nn.Linear(4, 2)(X))


def test_two_archives_of_one_class_and_the_class_itself_stay_apart():
    cells = run_cells("n = 1", handler(f"{FORWARD}n"))
    first = staged(cells.H)
    cells.n = 2
    second = staged(cells.H)
    cells.n = 3
    assert (first.predict(0), second.predict(0), cells.H().forward(0)) == (1, 2, 3)


def test_classes_can_be_packed_side_by_side():
    kinds = [run_cells(handler(f"{FORWARD}{n}")).H for n in range(8)]
    stages = [Stage(Path(tempfile.mkdtemp(dir=".")).resolve()) for _ in kinds]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_handler_class, stages, kinds))
    models = [loaded(stage) for stage in stages]
    assert [model.predict(0) for model in models] == list(range(8))


def test_a_script_that_runpy_names():
    Path("train.py").write_text(f"import tensorferry\n{handler(f'{FORWARD}7')}model = staged(H)")
    assert runpy.run_path("train.py", {"staged": staged})["model"].predict(0) == 7


def test_annotations_in_quotes_still_rebuild_a_record(notebook):
    inner = "class Inner(typing.NamedTuple): n: int"
    outer = "@dataclasses.dataclass\nclass Outer: inner: 'Inner'"
    forward = handler("def forward(self, x: 'Outer'): return x.inner.n")
    model = notebook("import dataclasses, typing", inner, outer, forward)
    assert model.predict({"x": {"inner": {"n": 5}}}) == 5


def test_an_extra_file_is_beside_the_scripts_file(notebook):
    Path("word.txt").write_text("packed")
    reads = handler(f"{FORWARD}Path(__file__).with_name('word.txt').read_text()")
    cells = "from pathlib import Path; __file__ = '/elsewhere/train.py'", reads
    assert notebook(*cells, extra_files=["word.txt"]).predict(0) == "packed"


def test_only_what_the_code_names_is_packed_and_pack_says_what(notebook, monkeypatch, capsys):
    monkeypatch.setenv("PASSWORD", "secret one")
    model = notebook(
        "import argparse; from os import environ; unused = 'secret two'",
        "data = torch.ones(10**6, 4); row = data[0]; args = argparse.Namespace(n=1, token='t')",
        handler(f"{FORWARD}x + row + args.n, environ['PASSWORD']"),
    )
    [pickled] = (path.read_bytes() for path in Path().rglob("packed_handler.pkl"))
    assert b"secret" not in pickled
    assert len(pickled) < 10_000
    assert 'these variables: row, args (with "n", "token")\n' in capsys.readouterr().err
    monkeypatch.setenv("PASSWORD", "the server's")
    output, password = model.predict(X)
    assert (output.tolist(), password) == ((X + 2).tolist(), "the server's")


ODD_ENUM = """
class Size(enum.Enum):
    SMALL = 1, 2
    def __init__(self, low, high): self.high = high
def f(x): return Size.SMALL.high
"""


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (
            ["f = [(n for n in [])]", CALLS_F],
            r'"f", which cannot be pickled .*generator.* load hook',
        ),
        (["import threading", handler("lock = threading.Lock()")], '"H.lock", which cannot be'),
        (["f = open('log.txt', 'w+')", CALLS_F], '"f", .*it is an open file'),
        (["import enum", ODD_ENUM, CALLS_F], "does not survive pickling"),
    ],
)
def test_what_a_pickle_cannot_carry_is_refused(notebook, cells, cause):
    with pytest.raises(Error, match=cause):
        notebook(*cells)


KEEPING = """
def make():
    last = None
    class H(tensorferry.TensorHandler):
        def load(self, _): return torch.nn.Identity()
        def examples(self): return [torch.rand(1, 4)]
        def prepare(self, value):
            {declare}
            {place} = value
            return value
        def finish(self, output, value): return output + {place}
    return H
H = make()
"""


@pytest.mark.parametrize(
    ("declare", "place"), [("", "self.kept"), ("global kept", "kept"), ("nonlocal last", "last")]
)
def test_data_between_the_hooks_of_a_pickled_class_stops_batching(declare, place):
    model = staged(run_cells(KEEPING.format(declare=declare, place=place)).H, batch_size=4)
    assert f"prepare keeps data in {place}, which finish" in " ".join(
        runner_of(model.handler).notes
    )
    assert torch.equal(model.predict(X), X * 2)


def test_callers_of_a_pickled_class_each_get_their_own_answer(pack, capsys):
    kind = run_cells(KEEPING.format(declare="", place="self.kept")).H
    config = {"maxBatchDelay": 5000}
    archive = pack(None, handler=kind, batch_size=4, config=config, progress=True)
    assert "requests run alone: prepare keeps data in self.kept" in capsys.readouterr().err
    requests = list(torch.rand(4, 1, 4))
    with serve(archive) as server, server.client() as client, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda x: client.predict("m", x), requests))
    torch.testing.assert_close(replies, [x * 2 for x in requests])


def test_load_shows_the_runners_warnings(capsys):
    training = torch.jit.trace(torch.nn.Dropout().train(), X, check_trace=False)
    load(TensorHandler, model=training, examples=[X])
    assert re.search(r"(?m)^warning: .*eval\(\)", capsys.readouterr().err)
