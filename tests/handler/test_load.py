"""tensorferry.load"""

import gc
import importlib
import json
import os
import subprocess
import sys
import textwrap
import traceback
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Error, InferenceError, InvalidInput, Spec, TensorHandler, TooLarge, load
from tests.handlers.net import Net
from tests.paths import PROBE, ROOT, TEST_HANDLERS
from tests.values import assert_same

X = torch.arange(8.0).reshape(2, 4)

SCALING = """
import os, sys, tensorferry, factor

class Scaling(tensorferry.TensorHandler):
    def load(self, model_dir):
        sys.path.append(os.path.join(model_dir, "vendor"))
        os.environ["SCALING_OFFSET"] = open("offset.txt").read()

    def forward(self, x):
        import late, tools.more
        return x * factor.VALUE, late.VALUE, tools.more.VALUE, int(os.environ["SCALING_OFFSET"])
"""


@pytest.fixture
def probe():
    with load(PROBE) as model:
        yield model


def scaling_archive(folder, number):
    for name in ("factor.py", "vendor/late.py", "tools/__init__.py", "tools/more.py"):
        (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "files" / name).write_text(f"VALUE = {number}")
    (folder / "files" / "offset.txt").write_text(str(number))
    (folder / "handler.py").write_text(SCALING)
    return archive(folder, "scaling", folder / "handler.py", extra_files=folder / "files")


def test_a_class_with_packs_arguments():
    class Scores(TensorHandler):
        inputs = {"x": Spec(torch.uint8, ("batch", 4))}

        def prepare(self, value):
            return value.float()

        def finish(self, output, value):
            return {"output": output, "best": output.argmax(1)}

    net = Net().eval()
    model = load(Scores, model=net, examples=[X.byte()])
    assert isinstance(model.handler, Scores)
    assert model.signature().outputs["output"] == Spec(torch.float32, ("batch", 8))
    torch.testing.assert_close(model.predict(X.byte().numpy())["output"], net(X))
    assert list(model.predict({"x": X.byte()}, outputs=["best"], device="cpu")) == ["best"]
    with pytest.raises(InvalidInput, match=r"expected uint8 \[batch, 4\]"):
        model.predict(X)


def test_the_settings_apply_and_are_checked(tmp_path):
    net = Net(3)
    torch.save(net.state_dict(), tmp_path / "weights.pt")
    given = {"model": Net, "weights": tmp_path / "weights.pt", "init": {"width": 3}}
    model = load(TensorHandler, **given, method="score", kwargs={"power": 2})
    torch.testing.assert_close(model.predict(X), net.score(X, 2))
    with pytest.raises(Error, match='did you mean "method"'):
        load(TensorHandler, **given, methd="score")


def test_values_cross_as_they_do_to_a_server(probe):
    assert_same(probe.predict(("numpy", X))["array"], X.T)
    first, second = probe.predict(("scratch", 1)), probe.predict(("scratch", 2))
    assert (first.add_(1).tolist(), second.tolist()) == ([2] * 3, [2] * 3)
    probe.predict(("keep", X))
    assert probe.handler.kept.data_ptr() != X.data_ptr()
    assert probe.predict(("status",))["inference_mode"]
    with pytest.raises(tensorferry.EncodeError):
        probe.predict(("echo", {1}))
    with pytest.raises(InferenceError, match='"odd" is a set'):
        probe.predict(("unsendable",))
    with pytest.raises(TooLarge, match="the reply takes"):
        probe.predict(("zeros", 2**28))
    with pytest.raises(InferenceError, match="SystemExit: 3"):
        probe.predict(("exit", 3))


@pytest.mark.parametrize(
    ("action", "kind", "cause"),
    [("raise", InferenceError, ValueError), ("refuse", InvalidInput, InvalidInput)],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_an_error_has_the_hooks_traceback(probe, action, kind, cause, streamed):
    call = (lambda value: list(probe.stream(value))) if streamed else probe.predict
    with pytest.raises(kind, match="no luck") as caught:
        call((action, "no luck"))
    assert type(caught.value.__cause__) is cause
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.filename, last.name) == (str(PROBE), f"do_{action}")
    assert probe.predict(("echo", 1)) == 1


def test_a_failing_example_has_its_traceback():
    with pytest.raises(Error, match="example-1 failed: ValueError: no luck") as caught:
        load(PROBE, examples=[("raise", "no luck")])
    assert traceback.extract_tb(caught.tb)[-1].name == "do_raise"


def test_a_stream_runs_as_it_is_read_and_is_closed_when_left(probe):
    values = probe.stream(("endless", 0))
    assert [next(values)[0] for _ in range(3)] == [0, 1, 2]
    assert not torch.is_inference_mode_enabled()
    values.close()
    assert probe.handler.kept == ("closed", 2)
    assert list(probe.stream(("echo", [1, 2]))) == [[1, 2]]
    assert probe.predict(("yield", [None, 2])) == list(probe.stream(("yield", [None, 2])))
    values = probe.stream(("yield", [{"a": 1, "b": 2}, ("raise", "late")]), outputs=["b"])
    assert next(values) == {"b": 2}
    with pytest.raises(InferenceError, match="late"):
        next(values)


def test_archives_with_the_same_files_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "factor", ours := type(sys)("factor"))
    paths = [scaling_archive(tmp_path / str(number), number) for number in (2, 3)]
    before = sys.path[:], dict(os.environ), Path.cwd()
    models = list(map(load, paths))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda model: model.predict(10), models * 20))
    assert answers == [(20, 2, 2, 2), (30, 3, 3, 3)] * 20
    assert (sys.path, dict(os.environ), Path.cwd()) == before
    assert sys.modules["factor"] is ours
    assert not {"handler", "late", "tools", "tools.more"} & sys.modules.keys()


def test_an_edit_shows_at_the_next_load(tmp_path):
    for number in (1, 2):  # within a second and at one size, which would fool a bytecode cache
        (tmp_path / "edited.py").write_text(
            "import tensorferry\nclass H(tensorferry.TensorHandler):\n"
            f"    def load(self, _): return lambda x: {number}\n"
        )
        assert load(tmp_path / "edited.py").predict(0) == number


def test_release_01s_archive_runs_on_the_installed_package():
    folder = ROOT / "tests" / "data" / "release-0.1"
    request, reply = (
        tensorferry.decode((folder / f"{name}.safetensors").read_bytes())
        for name in ("request", "reply")
    )
    with load(folder / "net.mar") as model:
        assert isinstance(model.handler, TensorHandler)
        torch.testing.assert_close(model.predict(request), reply)
        unpacked = Path(model.handler.context.system_properties["model_dir"])
        assert not (unpacked / "tensorferry").exists()
    assert not unpacked.exists()
    with pytest.raises(tensorferry.Unavailable, match="closed"):
        model.predict(request)


def test_its_files_go_with_the_model():
    folder = Path(load(PROBE).handler.context.system_properties["model_dir"])
    gc.collect()
    assert not folder.exists()


def test_a_handler_that_is_no_tensor_handler(pose_file):
    assert load(TEST_HANDLERS / "decoding.py").predict("x")[0] == "x"
    model = load(TEST_HANDLERS / "existing.py", model=pose_file)
    with pytest.raises(InvalidInput, match="no such mode"):
        model.predict(fields={"mode": "refuse"})
    with pytest.raises(InferenceError, match="cannot identify image"):
        model.predict(fields={"data": b"?"})
    with pytest.raises(InvalidInput, match="only a TensorHandler"):
        model.signature()


def test_torchserves_entry_points_and_context_can_be_used():
    class Wrapping(TensorHandler):
        def load(self, model_dir):
            return lambda x: x

        def postprocess(self, data):
            self.context.metrics.add_counter("Calls", 1)
            about = self.context.model_name, self.context.get_request_id(0)
            return [tensorferry.encode((body, about)) for body in super().postprocess(data)]

    body, about = load(Wrapping, name="wrapping").predict(7)
    assert (tensorferry.decode(body), about) == (7, ("wrapping", "local-1"))


def test_an_examples_hooks_can_use_headers():
    class Greeting(TensorHandler):
        def prepare(self, value):
            assert "user" not in self.context.get_all_request_header(0)
            return value

        def finish(self, output, value):
            self.context.set_response_header(0, "x-seen", "yes")
            return output, self.context.get_request_header(0, "user") or "nobody"

    model = load(Greeting, model=torch.jit.script(torch.nn.ReLU()), examples=[X], batch_size=2)
    assert_same(model.predict(X), (X, "nobody"))


def test_a_subclass_can_use_any_private_name(subclass):
    worker = subclass("""
        def load(self, model_dir):
            self._settings = self._metrics = self._loaded = self._host = self.__host = "mine"
        def forward(self, x): return [self._settings, self._metrics, self._loaded, self.__host]
    """)
    assert tensorferry.decode(worker.batch(tensorferry.encode(1))[0]) == ["mine"] * 4
    ours = [name for name, value in vars(worker.handler).items() if value != "mine"]
    assert [name for name in ours if name.startswith("_")] == ["_TensorHandler__host"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("model.pt", {}, r"got \"model\.pt\"; give a model as load\("),
        (Net, {}, "got Net; give a model"),
        ("absent.py", {}, "there is no file absent.py"),
        ("absent.mar", {}, "cannot read absent.mar"),
        ("absent.mar", {"dtype": "float16"}, "holds its own model and settings"),
        (TEST_HANDLERS / "net.py", {}, "exactly one class in net.py, got Block, Net"),
        (TensorHandler, {}, "holds no model"),
    ],
)
def test_mistakes_are_named(source, options, message):
    with pytest.raises(Error, match=message):
        load(source, **options)


def test_print_and_breakpoint_work_and_the_process_stays_as_it_was(tmp_path):
    script = f"""
        import ctypes, json, logging, os, torch
        asked, real = [], ctypes.CDLL.__getitem__
        ctypes.CDLL.__getitem__ = lambda self, name: asked.append(name) or real(self, name)
        def state(): return dict(os.environ), logging.root.handlers[:], torch.get_num_threads()
        before = state()
        import tensorferry
        class Stepped(tensorferry.TensorHandler):
            def finish(self, output, value):
                if value.shape[0] == 7:
                    print("in the hook")
                    breakpoint()
                return output
        tensorferry.load({str(ROOT / "tests/data/release-0.1/net.mar")!r})
        model = tensorferry.load(Stepped, model=torch.nn.ReLU(), examples=[torch.ones(1, 2)])
        model.predict(torch.ones(7, 2))
        print(json.dumps([state() == before, "mallopt" in asked]))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    clean = {"PATH": "", "HOME": str(tmp_path)}
    said = subprocess.check_output(command, input="p output.shape\nc\n", text=True, env=clean)
    assert said.startswith("in the hook\n")
    assert "torch.Size([7, 2])" in said
    assert json.loads(said.rpartition("(Pdb) ")[2]) == [True, False]


def handler_file(folder, body, name="handler.py", head=""):
    folder.mkdir(exist_ok=True)
    source = f"import os, sys, torch, tensorferry\n{head}\nclass H(tensorferry.TensorHandler):\n"
    source += "    def load(self, model_dir): pass\n" + textwrap.indent(
        textwrap.dedent(body), "    "
    )
    (folder / name).write_text(source)
    return folder / name


def test_a_class_and_its_model_share_the_programs_modules(tmp_path, monkeypatch):
    (tmp_path / "shared_mode.py").write_text("class Mode: pass")
    monkeypatch.syspath_prepend(tmp_path)
    import shared_mode

    class Asking(TensorHandler):
        def load(self, model_dir):
            return lambda _: __import__("shared_mode").Mode is shared_mode.Mode

    assert load(Asking, extra_files=[tmp_path / "shared_mode.py"]).predict(0) is True


@pytest.mark.parametrize(
    ("file", "head"),
    [
        ("taken.py", "sys.path.insert(0, '.'); from taken import VALUE"),
        ("src/taken.py", "sys.path.insert(0, 'src'); from taken import VALUE"),
        ("taken/part.py", "from taken.part import VALUE"),
    ],
)
def test_a_model_gets_its_own_module_however_it_imports_it(tmp_path, monkeypatch, file, head):
    def written(owner):
        (tmp_path / owner / file).parent.mkdir(parents=True)
        (tmp_path / owner / file).write_text(f"VALUE = {owner!r}")
        return tmp_path / owner / Path(file).parts[0]

    own = written("program")
    monkeypatch.syspath_prepend(own if own.name == "src" else own.parent)
    name = "taken.part" if "part" in file else "taken"
    ours = importlib.import_module(name)
    try:
        handler = handler_file(tmp_path, "def forward(self, x): return VALUE", head=head)
        models = [load(handler, extra_files=[written(owner)]) for owner in "ab"]
        assert [model.predict(0) for model in models] == ["a", "b"]
        assert sys.modules[name] is ours
    finally:
        for name in ("taken", "taken.part"):
            sys.modules.pop(name, None)


def test_a_hook_works_on_its_own_copy_of_a_file(tmp_path):
    (tmp_path / "notes.txt").write_text("a")
    body = """
        def forward(self, text):
            with open("notes.txt", "a") as file: file.write(text)
            return open("notes.txt").read()
    """
    model = load(handler_file(tmp_path, body), extra_files=[tmp_path / "notes.txt"])
    assert (model.predict("b"), (tmp_path / "notes.txt").read_text()) == ("ab", "a")


def test_streams_do_not_share_what_forward_leaves_on_the_handler(probe):
    pairs = zip(probe.stream(("prefill", 0)), probe.stream(("prefill", 100)))
    assert list(pairs) == [(0, 100), (1, 101), (2, 102)]


def test_torchs_modes_cross_in_neither_direction(tmp_path):
    body = """
        def load(self, model_dir):
            torch.set_grad_enabled(False)
            torch.set_default_dtype(torch.float64)
        def forward(self, x): return x @ x.T, torch.ones(1)
    """
    model = load(handler_file(tmp_path, body))
    with torch.autocast("cpu"):
        assert [part.dtype for part in model.predict(X)] == [torch.float32, torch.float64]
    assert (torch.is_grad_enabled(), torch.get_default_dtype()) == (True, torch.float32)


@pytest.mark.parametrize("damage", ["flipped", "encrypted"])
def test_an_archive_that_cannot_be_unpacked_is_named(tmp_path, damage):
    whole = ROOT / "tests" / "data" / "release-0.1" / "net.mar"
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "bad.mar", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
        weights = new.getinfo("weights.safetensors")
        weights.CRC ^= damage == "flipped"
        weights.flag_bits |= damage == "encrypted"
    with pytest.raises(tensorferry.DecodeError, match=r"bad\.mar: it cannot be unpacked"):
        load(tmp_path / "bad.mar")
