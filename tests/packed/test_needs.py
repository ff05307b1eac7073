"""What an archive needs on its server. tests/runtimes/ tries archives on a real older one."""

import json

import pytest

from tensorferry.files.needs import needs_of_pretrained

USUAL = "torch 2.4 or later; transformers"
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
    ],
)
def test_a_hugging_face_folder(tmp_path, version, config, weights, needed):
    (tmp_path / "config.json").write_text(json.dumps({**config, "transformers_version": version}))
    for name in weights:
        (tmp_path / name).touch()
    needs = needs_of_pretrained(tmp_path, "2.13.0")
    assert str(needs) == f"Python 3.9 or later; {needed}"
    assert needs.is_demanding is (needed != USUAL)
