"""Every format, packed and plainly archived, through one real server."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers
from torch.export import Dim

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Spec
from tests.compat import zip_equal
from tests.handlers.net import Net
from tests.paths import ROOT, TENSOR_HANDLER, TEST_HANDLERS

EXAMPLE = torch.zeros(1, 4)
FILES = ["script", "export", "aot", "onnx"]
WEIGHTS = ["state_dict", "safetensors"]
IDS = torch.tensor([[1, 2, 3, 4]])


@pytest.fixture(scope="module")
def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 50}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    return transformers.BertForSequenceClassification(config).eval()


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": [64, 64], "num_labels": 3}
    config = transformers.YolosConfig(
        num_hidden_layers=1, num_attention_heads=1, initializer_range=0.4, **sizes
    )
    size = {"shortest_edge": 64, "longest_edge": 96}
    processor = transformers.YolosImageProcessorPil(size=size)
    return transformers.YolosForObjectDetection(config).eval(), processor


@pytest.fixture(scope="module")
def files(net, bert, detector, tmp_path_factory):
    """The names have no suffixes, as a format is detected from the content."""
    folder = tmp_path_factory.mktemp("models, [odd] é")
    two_rows = (torch.zeros(2, 4),)
    free = ({0: Dim("batch")},)
    program = torch.export.export(net, two_rows, dynamic_shapes=free)
    torch.jit.script(net).save(folder / "script")
    torch.export.save(program, folder / "export.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "aot.pt2"))
    torch.onnx.export(net, two_rows, folder / "onnx.onnx", dynamic_shapes=free, external_data=False)
    for name in ("export.pt2", "aot.pt2", "onnx.onnx"):
        (folder / name).rename(folder / name.partition(".")[0])
    wrapped = {f"module.{key}": tensor for key, tensor in net.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": wrapped}, folder / "state_dict")
    safetensors.torch.save_file(net.state_dict(), folder / "safetensors")
    bert.save_pretrained(folder / "bert")
    for part in detector:
        part.save_pretrained(folder / "detector")
    return folder


@pytest.fixture(scope="module")
def client(net, bert, files, tmp_path_factory):
    store = tmp_path_factory.mktemp("store, [odd] é")

    def pack(name, model, examples=(EXAMPLE,), **options):
        tensorferry.pack(model, name=name, examples=examples, store=store, batch_size=4, **options)

    pack("module", net)
    pack("half", net, method="score", kwargs={"power": 2}, dtype=torch.bfloat16)
    tokens = {"input_ids": Spec(torch.int64, ("batch", "tokens"))}
    pack("bert_module", bert, [{"input_ids": IDS}], inputs=tokens)
    packs = [(name, files / name, {}) for name in FILES]
    packs += [(name, Net, {"weights": files / name, "init": {"width": 8}}) for name in WEIGHTS]
    packs.append(("bert", files / "bert", {"examples": [IDS]}))
    worked = {"examples": [], "handler": ROOT / "handlers" / "detector_handler.py"}
    packs.append(("detector", files / "detector", worked))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda job: pack(job[0], job[1], **job[2]), packs))

    for name in FILES:
        archive(store, f"plain_{name}", TENSOR_HANDLER, serialized_file=files / name)
    (files / "net.yaml").write_text("tensorferry: {model_class: Net}")
    for name in WEIGHTS:
        sources = {"model_file": TEST_HANDLERS / "net.py", "config_file": files / "net.yaml"}
        archive(store, f"plain_{name}", TENSOR_HANDLER, serialized_file=files / name, **sources)
    plain_folder = tmp_path_factory.mktemp("bert")
    bert.save_pretrained(plain_folder)
    archive(store, "plain_bert", TENSOR_HANDLER, extra_files=plain_folder)

    with tensorferry.serve(store) as server, server.client() as connected:
        yield connected


@pytest.mark.parametrize(
    "name", ["module", *FILES, *WEIGHTS, *(f"plain_{n}" for n in FILES + WEIGHTS)]
)
def test_each_format_gives_the_in_process_result(client, net, name):
    requests = [torch.rand(count, 4) for count in (1, 5, 2, 1, 1, 3)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda x: client.predict(name, x), requests))
    torch.testing.assert_close(replies, [net(x) for x in requests])


@pytest.mark.parametrize(
    "name", ["module", *FILES, *WEIGHTS, "plain_export", "plain_aot", "plain_onnx"]
)
def test_each_format_has_a_signature_and_checks_it(client, name):
    assert list(client.signature(name).inputs.values()) == [Spec(torch.float32, ("batch", 4))]
    with pytest.raises(tensorferry.InvalidInput, match="NumPy makes float64"):
        client.predict(name, EXAMPLE.double())


@pytest.mark.parametrize("name", ["bert", "plain_bert", "bert_module"])
def test_a_hugging_face_model_keeps_its_head(client, bert, name):
    ids = torch.randint(50, (3, 9))
    torch.testing.assert_close(client.predict(name, {"input_ids": ids}), dict(bert(ids)))


def test_named_axes_reach_the_caller(client):
    assert str(client.signature("bert_module")).splitlines() == [
        "input   input_ids  int64 [batch, tokens], values from 0 to 49",
        "output  logits     float32 [batch, 2]",
    ]


def test_a_module_is_exported_with_its_settings_and_left_unchanged(client, net):
    x = torch.rand(3, 4)
    assert net.block.weight.dtype is torch.float32
    expected = copy.deepcopy(net).bfloat16().score(x.bfloat16(), 2)
    torch.testing.assert_close(client.predict("half", x), expected)


def test_the_worked_detector_gives_ragged_outputs(client, detector):
    model, processor = detector
    generator = torch.Generator().manual_seed(0)
    requests = [torch.randint(256, (n, 3, 60, 80), generator=generator).byte() for n in (1, 3, 2)]
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda x: client.predict("detector", x), requests))
    for images, reply in zip_equal(requests, replies):
        output = model(**processor(list(images.numpy()), return_tensors="pt"))
        local = processor.post_process_object_detection(output, 0.8, [(60, 80)] * len(images))
        for found in reply:
            assert found.pop("names") == [f"LABEL_{label}" for label in found["labels"]]
        torch.testing.assert_close(reply, local, rtol=1e-3, atol=1e-3)
    assert len({len(found["boxes"]) for reply in replies for found in reply}) > 1
