"""The pages on preparing a model: handlers, packing, signatures, batching, sessions and GPUs."""

import ast
import json
import shutil

import numpy as np
import pytest
import torch

import tensorferry
from tensorferry.files.mar import read_archive
from tests.docs import follow as follower

KEY = "a-key-for-following-the-page"


def shown(page):
    """The page's one block of output, which is wrapped to fit."""
    [text] = (block.code for block in follower.blocks(page) if block.language == "text")
    return " ".join(text.split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("packing")


@pytest.fixture(scope="module")
def said(folder, pose_file):
    """The pages that only pack. Their stores are kept as store-0, store-1 and so on."""
    shutil.copy(pose_file, folder / "model.pt")
    np.save(folder / "image.npy", np.random.rand(1, 3, 320, 256).astype(np.float32))
    return follower.follow(
        ["docs/packing.md", "docs/signatures.md", "docs/batching.md", "docs/gpu.md"],
        folder,
        then="mv model_store store-$((count++))",
    )


def test_handlers(follow, tmp_path):
    pixels = np.random.randint(256, size=(1, 3, 320, 256), dtype=np.uint8)
    np.save(tmp_path / "pixels.npy", pixels)
    said = follow(
        "docs/handlers.md",
        then="tensorferry predict pose pixels.npy --pick scores --output scores.npy",
    )
    assert said("model.predict") == "torch.Size([2, 17])\n"
    assert ast.literal_eval(said("Countdown")) == [{"left": 3}, {"left": 2}, {"left": 1}]
    heatmaps = torch.jit.load(tmp_path / "model.pt")(torch.from_numpy(pixels) / 255)
    scores = torch.from_numpy(np.load(tmp_path / "scores.npy"))
    torch.testing.assert_close(scores, heatmaps.amax(dim=(2, 3)))


def test_packing(said, folder):
    assert "image   float32 [batch, 3, 320, 256]" in said("--config pose.yaml")
    archives = map(read_archive, (folder / "store-0").iterdir())
    assert {each.name: each.config["batchSize"] for each in archives} == {"conv": 8, "pose": 4}


def test_signatures(said, folder):
    with tensorferry.load(folder / "store-1" / "conv.mar") as model:
        assert model.predict(torch.rand(2, 3, 9, 7)).shape == (2, 8, 7, 5)
        with pytest.raises(tensorferry.InvalidInput) as refusal:
            model.predict(torch.rand(3, 32, 32))
    assert shown("docs/signatures.md") in str(refusal.value)


def errors_from(page, folder):
    return (folder / ".errors").read_text().partition(f"--- {page}")[2].partition("--- docs/")[0]


def test_batching(said, folder):
    assert shown("docs/batching.md") in errors_from("docs/batching.md", folder).splitlines()


def test_sessions(follow):
    said = follow("docs/sessions.md", setup=f"export KEY={KEY} TENSORFERRY_KEY={KEY}")
    assert 'state between calls, in "self.total", so it' in said("tensorferry serve")
    assert said("client.session").split() == ["tensor([1.])", "tensor([2.])", "tensor([1.])"]
    head, body = said("curl").split("\n\n")
    assert "x-session-id: " in head
    assert json.loads(body) == [5]


def test_gpus(said, folder):
    assert "share a pass of up to 8 rows" in errors_from("docs/gpu.md", folder)


def test_each_caller_of_the_speech_recipe_has_its_own_state(follow, tmp_path):
    said = follow("docs/recipes/speech.md")
    heard = map(ast.literal_eval, said("def listen").splitlines())
    sounds = torch.sin(torch.arange(4096) / 8), torch.zeros(4096)
    with tensorferry.load(tmp_path / "model_store" / "vad.mar") as model:
        for sound, probabilities in zip(sounds, heard, strict=True):
            h = torch.zeros(1, 64)
            expected = []
            for chunk in sound.view(-1, 1, 512):
                output = model.handler.forward(chunk, h)
                h = output["next"]
                expected.append(output["speech"].item())
            assert probabilities == pytest.approx(expected, abs=1e-5)


def test_the_pipeline_recipe_asks_the_large_model_when_the_small_one_is_unsure(follow, tmp_path):
    said = follow("docs/recipes/pipeline.md")
    rows = torch.arange(-32.0, 32).view(16, 4)
    store = tmp_path / "model_store"
    with tensorferry.load(store / "small.mar") as model:
        confidence, small = model.predict(rows).softmax(1).max(1)
    with tensorferry.load(store / "large.mar") as model:
        large = model.predict(rows).argmax(1)
    labels = ast.literal_eval(said('"cascade", torch'))
    assert labels == torch.where(confidence < 0.8, large, small).tolist()
    assert labels not in (small.tolist(), large.tolist())
