import io
import json
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tensorferry
from tensorferry import Error
from tensorferry.files.mar import read_archive
from tensorferry.wire.signature import signature_from_plain
from tests.formats.samples import Tripwire, read_value_file
from tests.handlers.net import Net
from tests.paths import TEST_HANDLERS
from tests.served.helpers import WITH_DEFAULT_SIGNALS, eventually

X = torch.zeros(1, 4)
CLI = [sys.executable, "-m", "tensorferry"]


def handler_file(folder, body, imports=""):
    source = f"import tensorferry\n{imports}\nclass H(tensorferry.TensorHandler):\n    {body}\n"
    (folder / "my_handler.py").write_text(source)
    return folder / "my_handler.py"


def test_a_missing_import_is_the_error_even_if_the_packer_has_it(pack, tmp_path, monkeypatch):
    (tmp_path / "left_out.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(Error, match=r"No module named 'left_out' \(at my_handler.py:2\)"):
        pack(None, handler=handler_file(tmp_path, "pass", "import left_out"))


def test_pack_warns_of_a_name_that_the_archive_does_not_carry(pack, tmp_path, capsys):
    imports = "from tensorferry import Client, Error, encode"
    pack(None, handler=handler_file(tmp_path, "def load(self, _): pass", imports))
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith("warning: the handler uses tensorferry.Client, which an archive does")


def test_pack_warns_of_training_mode_and_stores_its_verdict(pack, capsys):
    traced = torch.jit.trace(torch.nn.Dropout().train(), X, check_trace=False)
    with zipfile.ZipFile(pack(traced, examples=[torch.ones(1, 64)], batch_size=4)) as archive:
        stored = json.loads(archive.read("tensorferry-batching.json"))
    assert "warning: the model's dropout is in training mode" in capsys.readouterr().err
    assert (stored["version of torch"], stored["kind of device"]) == (torch.__version__, "cpu")
    assert stored["verdicts"][0]["text"].startswith("run alone")


def test_a_failing_example_is_named_and_the_old_archive_stays(pack, net, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "m.mar").write_bytes(b"the old one")
    np.save(tmp_path / "too wide.npy", np.zeros((1, 5), np.float32))
    with pytest.raises(Error, match=r"example-2-too_wide\.npy failed.*cannot be multiplied"):
        pack(torch.jit.script(net), examples=[X, tmp_path / "too wide.npy"], force=True)
    assert [path.read_bytes() for path in (tmp_path / "store").iterdir()] == [b"the old one"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_pack_leaves_the_old_archive(tmp_path, signal_number):
    (tmp_path / "model_store").mkdir()
    (tmp_path / "model_store" / "m.mar").write_bytes(b"the old one")
    started = tmp_path / "started"
    body = f"""def load(self, _):
        child = subprocess.Popen(["sleep", "99"])
        open({str(started)!r}, "w").write(f"{{os.getpid()}} {{child.pid}}")
        time.sleep(99)"""
    handler = handler_file(tmp_path, body, "import os, subprocess, time")
    with subprocess.Popen(
        [*WITH_DEFAULT_SIGNALS, *CLI, "pack", "--name", "m", "--handler", handler, "--force"],
        cwd=tmp_path,
    ) as packing:
        assert eventually(lambda: started.exists() and started.read_text(), 60)
        packing.send_signal(signal_number)
    assert packing.returncode != 0
    assert [path.read_bytes() for path in (tmp_path / "model_store").iterdir()] == [b"the old one"]
    for pid in started.read_text().split():
        assert eventually(lambda pid=pid: not Path("/proc", pid, "cwd").exists())


def test_a_crash_while_loading_is_reported(pack, tmp_path):
    with pytest.raises(Error, match=r"crashed \(status -6\)"):
        pack(None, handler=handler_file(tmp_path, "def load(self, _): os.abort()", "import os"))


def test_a_handlers_threads_and_processes_do_not_hold_up_the_pack(pack, tmp_path):
    body = f"""def load(self, _):
        threading.Thread(target=time.sleep, args=[999]).start()
        open({str(tmp_path / "pid")!r}, "w").write(str(subprocess.Popen(["sleep", "999"]).pid))"""
    handler = handler_file(tmp_path, body, "import subprocess, threading, time")
    assert pack(None, handler=handler, config={"startupTimeout": 60}).exists()
    assert eventually(lambda: not Path("/proc", (tmp_path / "pid").read_text(), "cwd").exists())


def test_a_class_needs_weights_that_fit(pack, tmp_path):
    with pytest.raises(Error, match="no weights, and would serve random ones"):
        pack(Net)
    torch.save({"other": X}, tmp_path / "weights.pt")
    with pytest.raises(Error, match=r'missing "block\.weight, block\.bias", surplus "other"'):
        pack(Net, weights=tmp_path / "weights.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_module_is_explained_and_not_loaded(pack, tmp_path, zipped):
    module = Net()
    module.wire = Tripwire(tmp_path / "tripped")
    torch.save(module, tmp_path / "whole.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(Error, match=r"pickle of Python objects \(.*Net\).*state_dict"):
        pack(tmp_path / "whole.pt")
    assert not (tmp_path / "tripped").exists()


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_mistakes_are_refused_with_their_cause(pack, net, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(net.state_dict(), "weights.pt")
    Path("cut.pt").write_bytes(Path("weights.pt").read_bytes()[:200])
    Path("pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("notes.txt").write_text("some notes on the model")
    for model, options, cause in [
        ("weights.pt", {}, "holds weights but no model"),
        ("cut.pt", {}, "damaged zip"),
        ("pointer.pt", {}, "git lfs pull"),
        ("notes.txt", {}, "seems to be text"),
        ("absent.pt", {}, "no file or folder absent.pt"),
        (".", {}, "without config.json"),
        (None, {}, "nothing to pack"),
        (net, {}, "needs examples"),
        (net, {"examples": X}, "list of examples"),
        (net, {"examples": [X.T]}, "fails on the first example"),
        (net, {"examples": [{"y": X}]}, 'missing "x"; surplus "y"'),
        (net, {"name": "../m"}, "expected a name"),
        (net, {"batch_size": 0}, "batch size"),
        (net, {"config": {"tensorferry": {"bacthing": "never"}}}, 'did you mean "batching"'),
        (net, {"extra_files": ["notes.txt", "notes.txt"]}, "two things"),
        (net, {"extra_files": ["."]}, "holds the model store"),
        (Branching(), {"examples": [X]}, "Pack its class and weights instead"),
    ]:
        with pytest.raises(Error, match=cause):
            pack(model, **options)
    assert not list((tmp_path / "store").iterdir())


def test_a_module_in_training_is_exported_for_inference_and_stays_in_training(pack):
    module = Net().train()
    with zipfile.ZipFile(pack(module, examples=[X])) as archive:
        program = torch.export.load(io.BytesIO(archive.read("model.pt2")))
    assert module.dropout.training
    x = torch.rand(50, 4)
    torch.testing.assert_close(program.module()(x=x), module.eval()(x))


def test_a_module_is_exported_on_what_the_handler_prepares(pack, tmp_path):
    body = """inputs = {"image": tensorferry.Spec(torch.uint8, ("batch", 3, "height", "width"))}
    def prepare(self, value): return value / 255
    def examples(self): return [torch.ones(n, 3, 8 * n, 12, dtype=torch.uint8) for n in (1, 2)]"""
    handler = handler_file(tmp_path, body, "import torch")
    archive = pack(torch.nn.Conv2d(3, 5, 1), handler=handler)
    assert str(signature_from_plain(read_archive(archive).signature)).splitlines() == [
        "input   image   uint8 [batch, 3, height, width]",
        "output  tensor  float32 [batch, 5, height, width]",
    ]


def test_an_lstm_module_gets_its_batch_axes(pack):
    state = torch.zeros(2, 1, 3)
    example = torch.zeros(1, 5, 4), (state, state)
    archive = pack(torch.nn.LSTM(4, 3, 2, batch_first=True), examples=[example])
    shown = str(signature_from_plain(read_archive(archive).signature))
    assert "input   hx.1   float32 [2, batch, 3]" in shown


def test_onnx_weights_in_a_side_file_are_taken_along(pack, tmp_path):
    torch.onnx.export(Net(4096).eval(), (X,), tmp_path / "net.onnx", external_data=True)
    assert read_archive(pack(tmp_path / "net.onnx", examples=[X])).files["net.onnx.data"] > 65536


def test_an_existing_handler_is_tried_on_raw_examples(pack, pose_file):
    jpeg = io.BytesIO()
    Image.new("RGB", (16, 16)).save(jpeg, "JPEG")
    with pytest.raises(Error, match=r"example-2 failed.*cannot identify image"):
        pack(pose_file, handler=TEST_HANDLERS / "existing.py", examples=[jpeg.getvalue(), b"no"])


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in other units elsewhere")
def test_memory_does_not_grow_with_the_archive(tmp_path):
    script = """
import resource, tensorferry
for name in ("small", "large"):
    tensorferry.pack(None, name=name, handler="my_handler.py", extra_files=[name])
    print(max(resource.getrusage(who).ru_maxrss for who in (0, -1)) // 1024)
"""
    handler_file(tmp_path, "def load(self, _): pass")
    for name, size in (("small", 1), ("large", 600 * 2**20)):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    # Through a shell, as a child starts with its parent's peak.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", script]
    small, large = map(int, subprocess.check_output(command, cwd=tmp_path).split())
    (tmp_path / "model_store" / "large.mar").unlink()
    assert small < 600
    assert large - small < 30


def test_examples_come_from_files_by_their_content(tmp_path):
    path = tmp_path / "example"
    for save, expected in [
        (lambda f: f.write(tensorferry.encode((X, 1))), (X, 1)),
        (lambda f: np.save(f, X), X),
        (lambda f: np.savez(f, x=X), {"x": X}),
        (lambda f: torch.save({"x": X}, f), {"x": X}),
        (lambda f: f.write(b"\xff\xd8\xff..."), b"\xff\xd8\xff..."),
    ]:
        with path.open("wb") as file:
            save(file)
        assert tensorferry.encode(read_value_file(path)) == tensorferry.encode(expected)


def test_the_command_line(pose_file, tmp_path):
    def run(*words):
        return subprocess.run([*CLI, *words], cwd=tmp_path, capture_output=True, text=True)

    np.save(tmp_path / "x.npy", np.zeros((1, 3, 32, 32), np.float32))
    packed = run("pack", pose_file, "--name", "pose", "--example", "x.npy", "--batch-size", "2")
    assert "Writing the archive" in packed.stderr
    assert "share a pass" in packed.stderr
    assert "float32 [batch, 3, *, *]" in run("inspect", "model_store/pose.mar").stdout
    facts = json.loads(run("inspect", "model_store/pose.mar", "--json").stdout)
    assert facts["signature"]["outputs"]["tensor"]["shape"] == ["batch", 17, None, None]

    mistake = run("pack", "x.npy", "--name", "pose")
    assert (mistake.returncode, mistake.stdout, mistake.stderr.count("\n")) == (1, "", 1)
    assert "NumPy .npy" in mistake.stderr
