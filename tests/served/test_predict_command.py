"""tensorferry predict, against a real server."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import tensorferry
from tensorferry.cli import main
from tensorferry.files.detect import Format
from tensorferry.files.readers import Record
from tensorferry.files.writers import write_checked
from tests.formats.samples import read_value_file
from tests.values import assert_same

ECHO = "probe", "action=echo.txt"


@pytest.fixture
def predict(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Path("echo.txt").write_text("echo\r\n", "utf-16")

    def predict(*words, status=0, **terminal):
        connection = "--address", server.address, "--key-file", str(server.key_file)
        arguments = ["predict", *words, *connection]
        result = CliRunner(**terminal).invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return predict


def test_a_spreadsheet_is_cast_by_the_signature(predict):
    Path("mes données.CSV").write_text("Scan 1\n" + ("0;" * 767 + "0,5\r\n") * 512, "utf-8-sig")
    result = predict("vision", "mes données.CSV", "--output", "new/out.JSON")
    assert "boxes  float32 [1, 1, 10, 7]  0.5 to 69.5  [0.5, 1.5," in result.stdout
    assert "line 1 is taken as a title" in result.stderr
    assert json.loads(Path("new/out.JSON").read_text())["count"] == 10


def test_saving_and_drawing_a_part(predict, client):
    image = torch.rand(512, 768, 1)
    np.save("x.npy", image)
    predict("vision", "image=x.npy", "--pick", "boxes", "--output", "boxes.npy")
    assert_same(torch.from_numpy(np.load("boxes.npy")), client.predict("vision", image)["boxes"])
    assert "1 heatmap 7 by 10" in predict("vision", "x.npy", "--output", "boxes.png").stdout
    assert Image.open("boxes.png").size == (7, 10)


def test_numpys_default_dtype_and_name(predict, client):
    image = np.random.default_rng(0).random((512, 768, 1))
    np.savez("x.npz", image)
    assert "give --dtype float32" in predict("vision", "x.npz", status=1).stderr
    expected = client.predict("vision", image.astype(np.float32))
    for word in ("x.npz", "image=x.npz"):
        predict("vision", word, "--dtype", "float32", "--output", "out.safetensors")
        assert_same(read_value_file(Path("out.safetensors")), expected)


def test_named_inputs_make_one_request(predict):
    Image.new("RGB", (4, 4)).save("lr=0.1.jpg")
    for word in ("argument=lr=0.1.jpg", "lr=0.1.jpg"):
        predict(*ECHO, word, "--output", "out.safetensors")
        assert read_value_file(Path("out.safetensors")) == Path("lr=0.1.jpg").read_bytes()


def test_long_text_is_shown_whole(predict):
    Path("x.json").write_text(json.dumps({"action": "echo", "argument": "word " * 30 + "\nend"}))
    assert predict("probe", "x.json").stdout.endswith("word \n    end\n")


def test_a_terminal_that_lacks_a_letter(predict):
    Path("é.json").write_text('["猫"]', "utf-8")
    assert "\\u732b" in predict(*ECHO, "é.json", charset="latin-1").stdout


def test_a_bad_file_fails_alone(predict):
    Path("1.json").write_text('{"action": "echo", "argument": [1]}')
    Path("2.json").write_text("[1,")
    Path("3.json").write_text('{"action": "refuse", "argument": "not today"}')
    Path("4.json").write_text('{"action": "echo", "argument": [4]}')
    result = predict("probe", *(f"{n}.json" for n in range(6)), "--output", "out", status=1)
    assert [line[:20] for line in result.stderr.splitlines()] == [
        "[1/6] Error: cannot ",
        "[3/6] Error: 2.json:",
        "[4/6] Error: 3.json:",
        "[6/6] Error: cannot ",
        "Error: 4 of 6 reques",
    ]
    saved = {path.name: read_value_file(path).item() for path in Path("out").iterdir()}
    assert saved == {"1.safetensors": 1, "4.safetensors": 4}


def test_no_answer_replaces_another_or_an_input(predict):
    names = ["a/x.npy", "b/x.npy", "b/X-3.npy", "a/x-2.npy"] + ["b/x.npy"] * 8
    for number, name in enumerate(names[:4]):
        Path(name).parent.mkdir(exist_ok=True)
        np.save(name, [number])
    result = predict(*ECHO, *names, "--output", "a", "--to", "npy", env={"FORCE_COLOR": "1"})
    assert "12/12" in result.stderr  # the bar
    found = {path.stem: np.load(path).item() for path in Path("a").iterdir()}
    assert len(found) == 2 + len(names)
    assert [found[stem] for stem in ("x", "x-2", "x-3", "x-4", "X-3-2", "x-2-2")] == [
        0,
        3,
        0,
        1,
        2,
        3,
    ]


def test_each_record_is_a_request(predict):
    records = [Record({"argument": torch.tensor([n])}, {}) for n in (1, 2)]
    Path("warm").write_bytes(write_checked(Format.WARMUP, records)[0])
    assert "warm, record 2" in predict(*ECHO, "warm", "--output", "out/").stdout
    assert read_value_file(Path("out/warm-record-2.safetensors")).item() == 2
    assert "expected a folder" in predict(*ECHO, "warm", "--output", "x.npy", status=1).stderr


def test_a_handler_that_tells_no_signature(predict):
    Path("x.json").write_text("[0.1]")
    result = predict("decoding", "x.json", "--pick", "0")
    assert "float32 [1]" in result.stdout
    assert "tells no signature" in result.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("nothing x.safetensors", 1, 'has no model "nothing"'),
        ("twice x.safetensors --version 3.0", 1, 'not in version "3.0"'),
        ("vision x.safetensors", 1, 'x.safetensors: input "image": expected float32'),
        ("vision imag=x.safetensors", 1, 'did you mean "image"'),
        ("vision image=a image=b", 2, "each input once"),
        ("vision image=x.safetensors x.safetensors", 1, "no input that is left"),
        ("vision x.safetensors --output ./x.safetensors", 1, "got the input"),
        ("vision a b --output out.npy", 1, "expected a folder"),
        ("vision a --output out.txt", 1, "name the format with --to"),
        ("vision a --output out.npy --to png", 1, "change one"),
        ("vision a --to png", 2, "give that too"),
        ("probe action=echo.txt x.safetensors --pick y", 1, "expected --pick"),
        ("probe action=echo.txt x.safetensors --output echo.txt/y.npy", 1, "cannot write"),
    ],
)
def test_a_mistake_gets_one_message(predict, words, status, message):
    Path("x.safetensors").write_bytes(tensorferry.encode(torch.ones(2)))
    errors = predict(*words.split(), status=status).stderr
    assert message in errors
    assert errors.count("Error:") == 1
