"""Real models, by name. `pytest -m 'not hub'` leaves these out."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import matplotlib.cbook
import pytest
import torch
import transformers
from PIL import Image

import tensorferry
from tensorferry.archive import hub
from tests.paths import ROOT
from tests.served.helpers import eventually

pytestmark = pytest.mark.hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
PHOTOGRAPH = Path(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


def tokenized(text):
    return dict(transformers.AutoTokenizer.from_pretrained(MINILM)(text, return_tensors="pt"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    example = tokenized("An example of a sentence.")
    until_full = {"maxBatchDelay": 60_000}
    padded = {"batch_size": 4, "pad": dict.fromkeys(example, 0), "config": until_full}
    tensorferry.pack(MINILM, name="minilm", examples=[example], store=store, **padded)
    tensorferry.pack(RESNET, name="resnet", examples=[torch.zeros(1, 3, 224, 224)], store=store)
    tensorferry.pack(
        RESNET, name="jpeg", handler=ROOT / "handlers" / "jpeg_handler.py", store=store
    )
    with tensorferry.serve(store) as running:
        yield running


def test_minilm_in_padded_batches(server):
    assert eventually(lambda: "also when padded along axis 1" in server.log())
    model = transformers.AutoModel.from_pretrained(MINILM)
    # These are short, as a long length runs alone until it has come often.
    texts = ["It rains.", "The ferry leaves at seven.", "Boats sail.", "We cross the river today."]
    requests = [tokenized(text) for text in texts]
    timings = [{} for _ in texts]
    with server.client() as client, ThreadPoolExecutor(4) as pool:
        calls = pool.map(lambda r, t: client.predict("minilm", r, timing=t), requests, timings)
        replies = list(calls)
    assert [timing["batch_size"] for timing in timings] == [4] * 4
    torch.testing.assert_close(replies, [dict(model(**r)) for r in requests], rtol=0, atol=1e-4)


def test_resnet_on_a_photograph(server):
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    processor = transformers.AutoImageProcessor.from_pretrained(RESNET)
    pixels = processor(Image.open(PHOTOGRAPH), return_tensors="pt")["pixel_values"]
    logits = model(pixels).logits
    with server.client() as client:
        torch.testing.assert_close(
            client.predict("resnet", pixels)["logits"], logits, rtol=0, atol=1e-4
        )
        best = client.predict("jpeg", {"image": PHOTOGRAPH.read_bytes()})
        with pytest.raises(tensorferry.InvalidInput, match="whole JPEG"):
            client.predict("jpeg", PHOTOGRAPH.read_bytes()[:9000])
    assert best["labels"][0] == "military uniform"
    torch.testing.assert_close(
        best["scores"], logits[0].softmax(0).topk(5).values, rtol=0, atol=1e-4
    )


def test_a_commit_can_be_pinned():
    folder = hub.download(MINILM, progress=False)
    assert hub.download(f"{MINILM}@{huggingface_hub.model_info(MINILM).sha}", False) == folder
    assert "1_Pooling/config.json" in hub.files_in(folder)
