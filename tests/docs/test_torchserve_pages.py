"""The pages that use stock TorchServe, and the one that leaves it."""

import json
import subprocess
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image

import tensorferry
from demo.pose import network
from tests.docs.follow import ROOT, blocks

PREDICTED = "sent torch.float32 [1, 3, 320, 256], got torch.float32 [1, 17, 80, 64]"


@pytest.fixture
def own_torchserve(monkeypatch):
    """`torchserve` finds its server by a file in the temporary folder, and outlives a failure."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setenv("TEMP", folder)
        yield
        subprocess.run(["torchserve", "--stop", "--foreground"], check=True)


@pytest.mark.torchserve
@pytest.mark.usefixtures("own_torchserve")
def test_the_readmes_two_ways_to_serve_and_the_clients_readme(follow, tmp_path):
    [caller] = blocks("client/README.md")
    (tmp_path / "caller.py").write_text(caller.code)
    (tmp_path / "model_store").mkdir()
    (tmp_path / "log4j2.xml").symlink_to(ROOT / "log4j2.xml")
    said = follow("README.md", then="python caller.py")
    assert PREDICTED in said("torchserve --start")
    assert "Ready: gRPC on 127.0.0.1:7070" in said("tensorferry serve")
    assert said("caller.py") == "torch.Size([1, 17, 80, 64])\n"


@pytest.mark.torchserve
def test_stock_torchserve(follow):
    said = follow("docs/torchserve.md", then="curl -s localhost:8080/v2/health/ready")
    assert PREDICTED in said("predict.py")
    assert "Token Authorization failed" in said(
        "curl"
    )  # the native server would say that it is ready


def test_moving_from_torchserve(follow, tmp_path):
    by_header = """
    curl --fail localhost:8080/predictions/pose -H "Authorization: Bearer $(cat key.txt)" \\
        -F data=@photo.jpg --output still_old.json
    curl --fail localhost:8080/predictions/pose -H "Authorization: Bearer $(cat key.txt)" \\
        -F data=@photo.jpg -H "tensorferry: 1" --output new.safetensors
    """
    said = follow("docs/recipes/from-torchserve.md", then=by_header)
    assert "torchserve" not in said("tensorferry serve")
    assert said("heatmaps.shape") == "torch.Size([17, 80, 64])\n"

    pixels = torch.from_numpy(np.array(Image.open(tmp_path / "photo.jpg")))
    expected = network()(pixels.permute(2, 0, 1) / 255)
    for name in ("old.json", "raw.json", "still_old.json"):
        lists = json.loads((tmp_path / name).read_text())
        torch.testing.assert_close(torch.tensor(lists), expected)
    message = (tmp_path / "new.safetensors").read_bytes()
    torch.testing.assert_close(tensorferry.decode(message), expected)
