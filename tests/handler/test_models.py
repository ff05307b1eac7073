import pytest
import torch
import transformers

from demo.pose import network
from tensorferry import InferenceError, TensorHandler, load
from tests.paths import TENSOR_HANDLER
from tests.values import assert_same

IMAGE = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def scripted(pose_file):
    return load(TENSOR_HANDLER, model=pose_file)


def test_torchscript(scripted):
    assert_same(scripted.predict(IMAGE), network()(IMAGE))


def test_a_torchscript_error_gives_the_cause_without_its_traceback(scripted):
    with pytest.raises(InferenceError) as caught:
        scripted.predict(IMAGE[:, :2])
    error = caught.value
    assert str(error).startswith("RuntimeError: Given groups=1")
    assert "to have 3 channels" in str(error)


def test_a_class_with_weights(tmp_path):
    (tmp_path / "stock_linear.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n    def __init__(self): super().__init__(32, 2)"
    )
    model = torch.nn.Linear(32, 2)
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    files = {"model": tmp_path / "stock_linear.py", "weights": tmp_path / "weights.pth"}
    assert_same(load(TENSOR_HANDLER, **files).predict(IMAGE), model(IMAGE))


def test_onnx(tmp_path):
    torch.onnx.export(network(), (IMAGE,), tmp_path / "pose.onnx", input_names=["image"])
    loaded = load(TENSOR_HANDLER, model=tmp_path / "pose.onnx")
    for reply in map(loaded.predict, [IMAGE, {"image": IMAGE}]):
        torch.testing.assert_close(reply, network()(IMAGE))


def test_a_hugging_face_output_arrives_as_a_dict_without_its_cache():
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=11)
    model = transformers.GPT2LMHeadModel(config).eval()
    loaded = load(type("Handler", (TensorHandler,), {"load": lambda *_: model}))
    ids = torch.tensor([[1, 2, 3]])
    request = {"input_ids": ids, "labels": ids, "output_hidden_states": True, "use_cache": True}
    local = dict(model(**request))
    [cache] = [name for name, part in local.items() if isinstance(part, transformers.Cache)]
    del local[cache]
    assert_same(loaded.predict(request), local)
