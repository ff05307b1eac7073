"""A class with its weights, from files as training leaves them."""

import argparse
import collections
import io
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

from tensorferry import Error, TensorHandler, load
from tensorferry.archive import trial
from tensorferry.archive.stage import Stage
from tensorferry.cli import main
from tensorferry.files.binary.saved_tensors import read_saved
from tensorferry.files.binary.state_dicts import restored, storable, write_state
from tensorferry.files.checkpoints import read_checkpoint
from tensorferry.runner.loading.weights import fill
from tests.formats.samples import Tripwire
from tests.handlers.net import Net
from tests.handlers.stateful import Awkward, Plain, Quantized, Unregistered
from tests.packed.test_pack import handler_file
from tests.paths import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz", "ignore:TypedStorage")

X = torch.arange(8.0).reshape(2, 4)
FILE = Path("runs/best.ckpt")


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FILE.parent.mkdir()


@pytest.fixture
def net():
    """Not the shared fixture, whose seed gives it the same weights as a test's first Net()."""
    return Net().eval()


def answer(saved, model=Net, **settings):
    torch.save(saved, FILE)
    return load(TensorHandler, model=model, weights=FILE, **settings).predict(X)


def prefixed(prefix, state):
    return {prefix + key: item for key, item in state.items()}


class AttributeDict(dict):
    pass


Snapshot = collections.namedtuple("Snapshot", "weights epoch")


def averaged(net):
    return torch.optim.swa_utils.AveragedModel(net).state_dict()


LAYOUTS = {
    "score": lambda s: {"state_dict": s, "best": np.float64(0.9), "curve": np.ones(3)},
    "arguments": lambda s: {"network": s, "args": argparse.Namespace(out=Path("x"), kind=Net)},
    "flat": lambda s: {**s, "epoch": 3, "mAP@0.5": np.float32(0.9), "args": argparse.Namespace()},
    "nested": lambda s: {"run": [{"nets": {0: s}}], "optimizer": {"state": {0: {"step": X}}}},
    "prefix": lambda s: {**prefixed("model.", s), "epoch": 3},
    "prefixes": lambda s: {"weights": prefixed("_orig_mod.module.", s)},
    "lightning": lambda s: {"state_dict": {**prefixed("net.", s), "loss.pos_weight": X}},
    "in an object": lambda s: argparse.Namespace(net=s),
    "in a subclass": lambda s: AttributeDict(net=collections.defaultdict(list, s)),
    "in a namedtuple": lambda s: Snapshot(s, 3),
    "tensor scores": lambda s: {**s, "loss": torch.tensor(0.1), "val_acc": torch.ones(1)},
    "compiled parts": lambda s: {"._orig_mod.".join(k.rsplit(".", 1)): v for k, v in s.items()},
    "underscore": lambda s: prefixed("net_", s),
    "twice": lambda s: {"last": s, "best": {key: item.clone() for key, item in s.items()}},
    "beside a misfit": lambda s: {"teacher": Net(3).state_dict(), "student": s},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_one_reading_that_fits(net, layout):
    assert torch.equal(answer(LAYOUTS[layout](net.state_dict())), net(X))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", range(6))
def test_every_pickle_protocol_and_no_code_runs(net, tmp_path, protocol, zipped):
    others = [
        np.ones(2),
        argparse.Namespace(a={1}),
        Tripwire(tmp_path / "tripped"),
        Plain(),
        b"\xff",
    ]
    saved = AttributeDict(net=net.state_dict(), others=others)
    torch.save(saved, FILE, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert torch.equal(load(TensorHandler, model=Net, weights=FILE).predict(X), net(X))
    assert not (tmp_path / "tripped").exists()


def test_a_checkpoint_from_python_2():
    weights = ROOT / "tests" / "data" / "python-2-checkpoint.pt"
    assert load(TensorHandler, model=Plain, weights=weights).predict(X[:1, 2:]).item() == -2.75


def test_python_2s_strings_and_torch_03s_tensors():
    torch.save(
        {"a": "é", "b": "??", "x": X}, file := io.BytesIO(), _use_new_zipfile_serialization=False
    )
    data = (
        file.getvalue().replace(b"X\2\0\0\0\xc3", b"U\2\xc3").replace(b"X\2\0\0\0??", b"U\2\xff\0")
    )
    data, count = re.subn(rb"(?s)_v2\n(.*)\x89ccollections\nOrderedDict\nq.\)Rq.", rb"\n\1", data)
    value = read_saved(data)
    assert (count, value["a"], value["b"], value["x"].tolist()) == (1, "é", b"\xff\0", X.tolist())


def test_the_user_chooses_among_several(net):
    other = Net().eval()
    saved = {"raw": other.state_dict(), "ema": prefixed("module.", net.state_dict())}
    with pytest.raises(Error, match=r'^runs/best.ckpt holds .*"raw", "ema.module".*--weights-key'):
        answer(saved)
    assert torch.equal(answer(saved, weights_key="raw"), other(X))
    assert torch.equal(answer(saved, weights_key="ema"), net(X))
    with pytest.raises(Error, match=r'did you mean "raw".*candidates are "raw", "ema.module"'):
        answer(saved, weights_key="rav")


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model"])
def test_what_release_01_took_is_still_taken(net, key, capsys):
    saved = {"ema": Net().state_dict(), key: prefixed("module._orig_mod.", net.state_dict())}
    saved["schedule"] = collections.Counter([30]), torch.device("cpu"), {1}
    assert torch.equal(answer(saved), net(X))
    assert '"ema" would fit too' in capsys.readouterr().err
    with pytest.raises(Error, match="several sets"):  # which release 0.1 refused
        answer({**saved, "score": np.float64(1)})


def test_a_layer_that_fits_by_chance_is_not_served_unasked(net):
    saved = prefixed("a.", Net(3).state_dict()) | prefixed("b.", net.state_dict())
    with pytest.raises(Error, match=r'larger model than Net, which fits only its part "b"'):
        answer(saved)
    assert torch.equal(answer(saved, weights_key="b"), net(X))


def test_a_part_of_a_layers_name_is_no_prefix_unasked(net):
    saved = {"conv.weight": X, **prefixed("aux_", net.state_dict())}
    with pytest.raises(Error, match=r'only its part "aux_".*--weights-key'):
        answer(saved)
    assert torch.equal(answer(saved, weights_key="aux_"), net(X))


def test_averaged_weights(net, capsys):
    assert torch.equal(answer(averaged(net)), net(X))
    assert 'left out "n_averaged"' in capsys.readouterr().err
    both = {"state_dict": averaged(net), "raw": Net().state_dict()}
    with pytest.raises(Error, match=r'several sets.*"state_dict.module", "raw"'):
        answer(both)
    assert torch.equal(answer(both, weights_key="state_dict"), net(X))


def test_a_set_that_was_passed_over_is_named(net, capsys):
    saved = {"state_dict": {**Net().state_dict(), "gain": X}, "raw": net.state_dict()}
    assert torch.equal(answer(saved), net(X))
    assert 'under "state_dict" do not fit: surplus "gain"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "shape"), [("temperature", ()), ("loss", (2,)), ("head.step", ()), ("val_bias", (1,))]
)
def test_a_surplus_tensor_that_may_be_a_weight_is_refused(net, key, shape):
    with pytest.raises(Error, match=f'does not fit Net: surplus "{key}"$'):
        answer({**net.state_dict(), key: torch.ones(shape)})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: {"net": Net(3).state_dict()}, 'under "net" does not fit Net: .*size mismatch'),
        (lambda: {**Net().state_dict(), "gain": X}, 'does not fit Net: .*surplus "gain"'),
        (lambda: {"model": Net()}, r"is a pickle of Python objects \(.*Net\)"),
        (lambda: Snapshot(Net(), 3), r"is a pickle of Python objects \(.*Net\)"),
        (lambda: [X], "holds no state dict"),
        (lambda: Snapshot(None, 3), "holds no state dict .* but a pickled .*Snapshot"),
        (
            lambda: torch.ao.quantization.quantize_dynamic(
                torch.nn.Sequential(torch.nn.Linear(4, 8))
            ).state_dict(),
            ".*has to quantize itself",
        ),
    ],
)
def test_a_refusal_names_the_users_path(make, cause):
    with pytest.raises(Error, match=f"^runs/best.ckpt {cause}"):
        answer(make())


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kind", [Awkward, Quantized])
def test_unusual_state_survives_as_safetensors(kind, zipped):
    trained = kind()
    trained(X)
    torch.save({"net": trained.state_dict()}, FILE, _use_new_zipfile_serialization=zipped)
    write_state(fill(kind, read_checkpoint(FILE), None).state, stored := Path("stored"))
    for weights in (FILE, stored):
        served = load(TensorHandler, model=kind, weights=weights)
        assert torch.equal(served.predict(X), trained.eval()(X))
    if kind is Awkward:
        assert served.handler.model.notes == trained.notes
        tensors = safetensors.torch.load_file(stored)
        assert torch.equal(tensors["turned"], trained.turned)
        assert "second.weight" not in tensors


def test_one_element_of_a_column_survives_in_a_dtype_that_messages_lack():
    column = torch.tensor([[1 + 2j, 3, 4]], dtype=torch.complex128)[:, 0]
    torch.save({"column": column}, FILE)
    assert torch.equal(restored(storable(read_checkpoint(FILE).tree["column"])), column)


def test_a_class_without_weights_is_refused_unless_it_needs_none():
    for kind, init in [(Quantized, {}), (Unregistered, {"is_random": True})]:
        with pytest.raises(Error, match="no weights, and would serve random ones"):
            load(TensorHandler, model=kind, init=init)
    constant = load(TensorHandler, model=Unregistered, init={"is_random": False})
    assert torch.equal(constant.predict(X), (X - 1) * 2)


def test_pack_stores_the_chosen_weights_and_no_pickle(net):
    saved = {"raw": Net().state_dict(), "ema": net.state_dict(), "args": argparse.Namespace()}
    torch.save(saved, FILE)
    words = ["pack", f"{ROOT}/tests/handlers/net.py:Net", "--name=m", f"--weights={FILE}"]
    assert "load: runs/best.ckpt holds several" in CliRunner().invoke(main, words).output
    assert CliRunner().invoke(main, [*words, "--weights-key=ema"]).exit_code == 0
    with zipfile.ZipFile("model_store/m.mar") as archive:
        assert FILE.name not in archive.namelist()
        stored = safetensors.torch.load(archive.read("weights.safetensors"))
    torch.testing.assert_close(stored, dict(net.state_dict()), rtol=0, atol=0)
    assert torch.equal(load("model_store/m.mar").predict(X), net(X))


def test_a_handler_with_its_own_load_keeps_its_checkpoint(pack):
    torch.save({"offset": 7}, FILE)
    body = "def load(self, _): return lambda x: x + torch.load('best.ckpt')['offset']"
    handler = handler_file(Path(), body, "import torch")
    assert load(pack(Net, weights=FILE, handler=handler)).predict(1) == 8


@pytest.mark.parametrize(
    ("file", "text", "is_kept"),
    [
        ("reader.py", "KEY = 'serializedFile'", True),
        ("reader_net.py", "PATH = 'best.ckpt'", True),
        ("helper.py", "PATTERN = '*.ckpt'", True),
        ("config.yaml", "handler: {classes: best.ckpt}", True),
        ("reader.py", "PATH = 'labels.txt'", False),
    ],
)
def test_a_checkpoint_that_the_users_code_mentions_is_kept(net, monkeypatch, file, text, is_kept):
    torch.save({"net": net.state_dict(), "classes": ["a", "b"]}, FILE)
    texts = {
        "reader.py": "import tensorferry\nclass H(tensorferry.TensorHandler): pass\n",
        "reader_net.py": (ROOT / "tests/handlers/net.py").read_text(),
        "config.yaml": "tensorferry: {model_class: Net}\n",
        "helper.py": "",
    }
    texts[file] += text
    for name, content in texts.items():
        Path(name).write_text(content)
    stage = Stage(Path.cwd())
    stage.add_handler(Path("reader.py"))
    stage.add_class(Path("reader_net.py"), FILE)
    stage.add_extra(Path("helper.py"))
    Path("config.yaml").rename(stage.place("config.yaml", "config-file"))
    (stage.files / "tensorferry").mkdir()
    (stage.files / "tensorferry/ours.py").write_text("KEY = 'serializedFile'")
    stage.linked_copy(folder := Path("unpacked").absolute())
    monkeypatch.syspath_prepend(folder)
    names = {option: path.name for option, path in stage.options.items()}
    try:
        assert '"net"' in trial._convert(folder, names, "converted")["note"]
    finally:
        del sys.modules["reader"], sys.modules["reader_entry"], sys.modules["reader_net"]
    assert Path("converted").exists() != is_kept
