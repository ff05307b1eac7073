"""The setting `dtype`."""

import pytest
import torch
from torch import nn

import tensorferry
from tensorferry import Error, InvalidInput


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 1 / 10000 ** (torch.arange(0, 16, 2) / 16))
        self.linear = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)

    def forward(self, positions):
        angles = (positions[..., None] * self.inv_freq).cos()
        return angles, self.linear(self.norm(self.linear(angles.to(torch.float32))))


class RotaryByProduct(Rotary):
    def forward(self, positions):
        angles = (positions[..., None] @ self.inv_freq[None]).cos()
        return angles, self.linear(torch.einsum("bp,f->bpf", positions, self.inv_freq).cos())


class Scales(nn.Module):
    def forward(self, x):
        return x / 1000


class Cancels(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, bias=False)
        nn.init.eye_(self.linear.weight)

    def forward(self, x):
        return self.linear(x + 1000) - 1000


POSITIONS = torch.arange(2048.0)[None]


def served(model, example, dtype):
    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            return model

    return tensorferry.load(Handler, examples=[example], dtype=dtype, batch_size=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["eager", "scripted", "traced", "exported"])
def test_layers_are_cast_and_the_rest_keeps_its_precision(form, dtype):
    model = Rotary().eval().requires_grad_(False)
    angles, output = model(POSITIONS)
    if form == "eager":
        loaded = served(model, POSITIONS, dtype)
    else:
        model = torch.jit.script(model) if form == "scripted" else model
        model = torch.jit.trace(model, POSITIONS) if form == "traced" else model
        options = {"model": model, "examples": [POSITIONS], "dtype": dtype, "batch_size": 2}
        loaded = tensorferry.load(tensorferry.TensorHandler, **options)
    for _ in range(3):  # TorchScript optimises its later runs
        answer = loaded.predict(POSITIONS)
        torch.testing.assert_close(answer[0], angles)
        assert answer[1].dtype is dtype
        torch.testing.assert_close(answer[1].float(), output, atol=0.1, rtol=0)
    module = getattr(loaded.handler.model, "module", loaded.handler.model)
    assert {p.dtype for p in module.parameters() if p.ndim > 1} == {dtype}


@pytest.mark.parametrize("form", ["eager", "exported", "compiled"])
def test_a_product_that_no_layer_enters_keeps_its_precision(form):
    model = RotaryByProduct().requires_grad_(False)
    expected = model(POSITIONS)
    options = {"examples": [POSITIONS[:, :8], POSITIONS[:, :12]], "dtype": "bfloat16"}

    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            return model if form != "exported" else super().load(model_dir)

    options |= {"model": model} if form == "exported" else {}
    options |= {"compile": {"backend": "aot_eager"}} if form == "compiled" else {}
    angles, output = tensorferry.load(Handler, **options).predict(POSITIONS)
    torch.testing.assert_close(angles, expected[0])
    assert output.dtype is torch.bfloat16
    torch.testing.assert_close(output.float(), expected[1], atol=0.05, rtol=0)


def test_finish_may_call_a_layer_and_a_layers_result_may_go_anywhere():
    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            return nn.Linear(2, 2)

        def forward(self, x):
            x[x > 0] = self.model(x)[x > 0]
            return x

        def finish(self, output, value):
            return self.model(output)

    loaded = tensorferry.load(Handler, examples=[torch.ones(1, 2)], dtype="bfloat16")
    layer, x = loaded.handler.model, torch.ones(1, 2)
    torch.testing.assert_close(loaded.predict(x), layer(layer(x.bfloat16())))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(4, 4),
        lambda: nn.GRU(4, 4),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lambda: nn.Sequential(
            nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.PReLU(), nn.GroupNorm(2, 4)
        ),
        lambda: nn.Sequential(nn.ConvTranspose1d(3, 3, 1), nn.LayerNorm([3, 4])),
    ],
)
def test_torchs_layers_run_in_half_precision(layer, dtype):
    model, x = layer().eval().requires_grad_(False), torch.rand(2, 3, 4)
    expected = model(x)
    answer = served(model, x, dtype).predict(x)
    torch.testing.assert_close(answer, expected, atol=0.1, rtol=0, check_dtype=False)


def test_an_input_that_float16_cannot_hold_is_refused():
    loaded = served(Scales(), torch.ones(1, 2), "float16")
    assert loaded.predict(torch.tensor([[2049.0, 1500]]))[0].tolist() == pytest.approx([2.049, 1.5])
    with pytest.raises(InvalidInput, match="float16, which holds values up to 65504"):
        loaded.predict(torch.tensor([[250000.0, 1500]]))
    loaded = served(Scales(), torch.ones(1, 2), "bfloat16")
    assert loaded.predict(torch.tensor([[250000.0, 1500]])).tolist() == [[250, 1.5]]


def test_so_is_one_that_overflows_inside():
    linear = nn.Linear(2, 1)
    nn.init.ones_(linear.weight)
    loaded = served(linear, torch.ones(1, 2), "float16")
    with pytest.raises(InvalidInput, match="overflows float16"):
        loaded.predict(torch.full((1, 2), -60000.0))
    assert loaded.predict(torch.tensor([[torch.nan, 1]])).isnan()


def test_even_if_a_later_step_hides_it():
    class Chooses(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(1)

    model = Chooses(1, 2, bias=False)
    model.weight.data = torch.tensor([[100.0], [200.0]])
    loaded = served(model, torch.ones(1, 1), "float16")
    assert loaded.predict(torch.tensor([[10.0]])).tolist() == [1]
    with pytest.raises(InvalidInput, match="overflows float16"):
        loaded.predict(torch.tensor([[1000.0]]))


def test_a_model_may_mean_to_give_infinities():
    loaded = served(lambda x: x.masked_fill(x < 1, -torch.inf), torch.eye(2), "float16")
    assert loaded.predict(torch.zeros(2, 2)).isneginf().all()


def test_a_stream_is_cast_too():
    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            return nn.Linear(2, 2)

        def forward(self, x):
            yield from (self.model(x) for _ in range(2))

    stream = tensorferry.load(Handler, dtype="bfloat16").stream(torch.ones(1, 2))
    assert [value.dtype for value in stream] == [torch.bfloat16] * 2


def test_pack_prints_the_difference(tmp_path, capsys):
    tensorferry.pack(Rotary(), name="m", examples=[POSITIONS], dtype="bfloat16", store=tmp_path)
    assert "outputs differ from the uncast model's by 0." in capsys.readouterr().err


def test_pack_refuses_answers_that_have_gone_wrong(tmp_path):
    model, example = torch.jit.script(Cancels()), torch.rand(1, 4)
    with pytest.raises(Error, match=r"in bfloat16, the output for example-1 is off by \d+%"):
        tensorferry.pack(model, name="m", examples=[example], dtype="bfloat16", store=tmp_path)
    assert not list(tmp_path.iterdir())
