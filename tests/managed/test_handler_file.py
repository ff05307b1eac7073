"""`tensorferry serve handler.py`, with no archive."""

import pytest
import torch
from click.testing import CliRunner

import tensorferry
from tensorferry.cli import main
from tests.managed.helpers import failures, steady_load
from tests.managed.test_commands import serving
from tests.served.helpers import eventually

HANDLER = """
import tensorferry
from parts.words import WORD

class Unused(tensorferry.TensorHandler):
    pass

class Mine(tensorferry.TensorHandler):
    def finish(self, output, value):
        return {{"y": output * {factor}, "word": WORD}}
"""


def test_each_good_edit_is_served_and_a_broken_one_is_told(tmp_path):
    def answer():
        reply = client.predict("mine", torch.ones(1, 1), version="3.1")
        return reply["y"].item(), reply["y"].dtype, reply["word"]

    def save_weights(weight):
        torch.save({"weight": torch.tensor([[weight]]), "bias": torch.zeros(1)}, weights)

    handler = tmp_path / "handler.py"
    handler.write_text(HANDLER.format(factor=1))
    (tmp_path / "parts").mkdir()
    (words := tmp_path / "parts" / "words.py").write_text("WORD = 'one'")
    (model := tmp_path / "net.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n  def __init__(self): super().__init__(1, 1)"
    )
    weights = tmp_path / "weights.pt"
    save_weights(2.0)
    flags = ["--reload", "--name", "mine", "--version", "3.1", "--dtype", "bfloat16"]
    flags += ["--model", model, "--weights", weights, "--extra-file", words.parent]
    (temporary := tmp_path / "t").mkdir()
    with (
        serving(tmp_path, f"{handler}:Mine", *flags, TMPDIR=str(temporary)) as (address, said),
        tensorferry.Client(address, retries=0) as client,
    ):
        assert answer() == (2, torch.bfloat16, "one")
        with steady_load({"direct": answer}) as calls:
            handler.write_text(HANDLER.format(factor="("))
            assert eventually(lambda: "goes on serving" in said(), 60)
            assert "SyntaxError" in said().partition("goes on serving")[2]
            handler.unlink()
            assert eventually(lambda: "there is no file" in said())
            assert answer()[0] == 2
            handler.write_text(HANDLER.format(factor=5))
            assert eventually(lambda: answer()[0] == 10, 60)
            words.write_text("WORD = 'two'")
            assert eventually(lambda: answer()[2] == "two", 60)
            save_weights(3.0)
            assert eventually(lambda: answer()[0] == 15, 60)
    assert failures(calls) == []
    assert list(temporary.glob("tensorferry-*")) == []
    assert list(tmp_path.glob("*.mar")) == list(tmp_path.glob("*.json")) == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a.mar", "--dtype", "float16"], "--dtype goes with a handler's file"),
        (["h.py", "a.mar"], "a handler's file is served alone"),
        (["absent.py:H"], "'absent.py' does not exist"),
        (["h.py", "--name", "a b"], "expected a name of letters"),
        (["h.py", "--state-file", "state.json"], "--state-file needs archives"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mar").touch()
    (tmp_path / "h.py").touch()
    result = CliRunner().invoke(main, ["serve", *words])
    assert result.exit_code != 0
    assert cause in result.output
