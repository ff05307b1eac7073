"""docs/tutorial.md, followed from top to bottom."""

import json

import pytest
import torch

import tensorferry
from tensorferry.archive.hub import download


@pytest.mark.hub
def test_the_tutorial(follow, tmp_path):
    for layers in (6, 12):
        download(f"sentence-transformers/all-MiniLM-L{layers}-v2", progress=False)
    own_home = "export HOME=$PWD"  # the page reads its key from ~/.cache
    said = follow("docs/tutorial.md", setup=own_home, then="tensorferry status --json")

    assert said("as error") == 'torch.Size([2, 384])\ninput "texts": expected list, got int\n'
    assert [len(vector) for vector in json.loads(said("curl"))] == [384]
    assert all(word in said("bench") for word in ("example", "BATCH", "QUEUE", "FORWARD"))
    assert "2.0 (default)" in said("deploy")
    assert json.loads(said("--json"))["embed"]["default"] == "1.0"

    # The second model has a shorter limit than its tokenizer says.
    long = ["ferry " * 126, "ferry " * 126 + "cheese " * 200]
    with tensorferry.load(tmp_path / "model_store" / "embed.mar") as model:
        torch.testing.assert_close(*model.predict(long))
        for not_texts in ([], [1, 2]):
            with pytest.raises(tensorferry.InvalidInput, match="one or more strings"):
                model.predict(not_texts)
