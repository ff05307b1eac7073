"""What an archive needs on its server. tests/runtimes/ runs archives on a real older runtime."""

import json
import sys
import zipfile

import pytest
from click.testing import CliRunner

import tensorferry
from tensorferry.cli import main
from tensorferry.files.needs import needs_of_pretrained
from tests.paths import ROOT

USUAL = "torch 2.4 or later; transformers"
HANDLER = """
import os, tensorferry
def step(name):
    if os.environ.get("FAILING_STEP") == name: raise TypeError("too old")
step("import")
class Handler(tensorferry.TensorHandler):
    def load(self, model_dir): step("load")
    def forward(self, x): return step("forward") or x
"""
ROPE = {"rope_parameters": {"rope_theta": 5e5}}


@pytest.mark.parametrize(
    ("version", "config", "weights", "needed"),
    [
        ("5.1.0", {"scale_decoder_outputs": True}, ["model.safetensors"], USUAL),
        ("5.1.0", {"rope_parameters": None}, ["model.safetensors", "pytorch_model.bin"], USUAL),
        ("4.57.0", {"model_type": "mt5"}, ["model.safetensors"], USUAL),
        (None, {}, ["pytorch_model.bin"], "torch 2.6 or later; transformers"),
        ("5.1.0", {"text_config": ROPE}, ["model.safetensors"], f"{USUAL}>=5"),
        ("5.1.0", {"scale_decoder_outputs": False}, ["model.safetensors"], f"{USUAL}>=5"),
        ("5.1.0", {"model_type": "mt5"}, ["model.safetensors"], f"{USUAL}>=5"),
        ("5.1.0", {"model_type": "whisper"}, ["model.safetensors"], f"{USUAL}>=5"),
    ],
)
def test_a_hugging_face_folder(tmp_path, version, config, weights, needed):
    config = {"model_type": "t5", **config, "transformers_version": version}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in weights:
        (tmp_path / name).touch()
    needs = needs_of_pretrained(tmp_path, "2.13.0")
    assert str(needs) == f"Python 3.9 or later; {needed}"
    assert needs.is_above_minimum is (needed != USUAL)


def test_an_archive_of_0_1_needs_a_newer_python_only_on_torchserve():
    released = ROOT / "tests" / "data" / "release-0.1" / "net.mar"
    shown = CliRunner().invoke(main, ["inspect", str(released)]).output
    assert "needs Python 3.9 or later; torch 2.4 or later; on TorchServe, Python 3.11 and" in shown


def test_a_failure_names_both_versions_if_they_differ(pack, tmp_path, monkeypatch):
    (tmp_path / "handler.py").write_text(HANDLER)
    same = pack(None, handler=tmp_path / "handler.py", examples=[1])
    other = tmp_path / "other.mar"
    python = "{}.{}".format(*sys.version_info)
    with zipfile.ZipFile(same) as source, zipfile.ZipFile(other, "w") as target:
        for name in source.namelist():
            records = name in ("handler_entry.py", "tensorferry-runtime.json")
            data = source.read(name)
            target.writestr(name, data.replace(python.encode(), b"3.99") if records else data)
    for step in ("import", "load", "forward"):
        monkeypatch.setenv("FAILING_STEP", step)
        said = rf"packed with Python 3\.99.*, and this is Python {python}.*TypeError: too old"
        with pytest.raises(tensorferry.Error, match=said):
            tensorferry.load(other)
        with pytest.raises((TypeError, tensorferry.Error), match=r"^(?!.*packed with).*too old"):
            tensorferry.load(same)
