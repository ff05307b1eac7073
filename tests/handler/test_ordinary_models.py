"""Models as people write them: with records, gradients and operators of their own."""

import dataclasses
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch import nn

import tensorferry
from tensorferry import InferenceError, InvalidInput, TensorHandler
from tests.handler.asking import ask
from tests.handler.test_state import holding
from tests.values import assert_same

A, B = torch.rand(1, 4), torch.rand(1, 4)


@dataclasses.dataclass(frozen=True)
class Scores:
    doubled: torch.Tensor
    parts: list


class Pair(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor


@dataclasses.dataclass
class Features:
    a: torch.Tensor
    b: torch.Tensor


class GivesRecord(nn.Module):
    def forward(self, x):
        return Scores(x * 2, [Features(x, x + 1)])


class TakesPair(nn.Module):
    def forward(self, pair: Pair, scale: float = 1.0):
        return (pair.a - pair.b) * scale


class TakesDataclass(nn.Module):
    def forward(self, features: Features):
        return features.a - features.b


class TakesDict(nn.Module):
    def forward(self, batch: dict[str, torch.Tensor]):
        return batch["a"] - batch["b"]


def exporting(model, **options):
    return tensorferry.load(TensorHandler, model=model, **options)


def scripting(model, **options):
    return exporting(torch.jit.script(model), **options)


@pytest.mark.parametrize("load", [holding, exporting])
def test_a_dataclass_output_arrives_as_a_dict(load):
    loaded = load(GivesRecord(), examples=[A])
    assert_same(loaded.predict(B), {"doubled": B * 2, "parts": [{"a": B, "b": B + 1}]})
    assert_same(loaded.predict(B, outputs=["doubled"]), {"doubled": B * 2})


def test_a_dataclass_output_is_divided_and_finish_gets_its_class(serving):
    body = "def finish(self, output, value): return output.parts[0].b"
    worker = serving(GivesRecord(), A, body=body)
    assert_same(ask(worker, A, B), [A + 1, B + 1])
    assert len(worker.passes) == 1


@pytest.mark.parametrize("load", [holding, exporting])
@pytest.mark.parametrize(
    ("kind", "value", "name"),
    [
        (TakesPair, Pair(A, B), "pair"),
        (TakesDataclass, {"a": A, "b": B}, "features"),
        (TakesDict, {"a": A, "b": B}, "batch"),
    ],
)
def test_a_model_that_takes_one_container(load, kind, value, name):
    for example in (value, {name: value}):
        loaded = load(kind(), examples=[example])
        for request in (value, (value,), {name: value}):
            assert_same(loaded.predict(request), A - B)


def test_a_dict_that_may_not_be_the_one_input():
    tokens = {"input_ids": A, "mask": B}
    loaded = holding(lambda inputs: inputs["mask"], examples=[tokens])
    assert_same(loaded.predict(tokens), B)
    for model, example in [
        (lambda batch, **options: batch["mask"], tokens),
        (lambda batch: batch["image"], {"image": A}),
        (lambda batch: batch["batch"], {"batch": A, "mask": B}),
    ]:
        with pytest.raises(tensorferry.Error, match=r'send {"batch": value}'):
            holding(model, examples=[example])


def test_torchscript_takes_one_too():
    assert_same(
        scripting(TakesDict(), examples=[{"a": A, "b": A}]).predict({"a": A, "b": B}), A - B
    )
    assert_same(scripting(TakesPair(), examples=[(Pair(A, A),)]).predict(Pair(A, B)), A - B)


def test_such_requests_share_a_pass_and_are_checked(serving):
    worker = serving(TakesDict(), {"a": A, "b": B})
    *replies, error = ask(worker, {"a": A, "b": B}, {"a": B, "b": A}, {"a": A})
    assert_same(replies, [A - B, B - A])
    assert len(worker.passes) == 1
    assert 'input "batch": missing "b"' in str(error)


def test_without_an_example_the_error_shows_what_to_send():
    with pytest.raises(InvalidInput, match=r'send \{"batch": value\}'):
        holding(TakesDict()).predict({"a": A, "b": B})
    with pytest.raises(InvalidInput, match=r'send \{"pair": value\}'):
        holding(lambda pair: pair.a).predict(Pair(A, B))
    with pytest.raises(InferenceError, match="unless the parameter is annotated with its class"):
        holding(lambda pair: pair.a).predict({"pair": Pair(A, B)})
    with pytest.raises(InvalidInput, match='a tuple or a dict of "a", "b", to make a Pair'):
        holding(TakesPair()).predict({"pair": (A,)})


def test_a_mistyped_name_is_still_called_one():
    with pytest.raises(tensorferry.Error, match='did you mean "input"'):
        holding(nn.ReLU(), examples=[{"inputs": A}])


class Saliency(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x):
        score = self.layer(x.requires_grad_())
        return {"score": score, "slope": torch.autograd.grad(score.sum(), x)[0]}


def test_a_gradient_needs_the_setting_that_the_error_names():
    model = Saliency()
    with pytest.raises(InferenceError, match="setting gradients: true"):
        holding(model).predict(A)
    with pytest.raises(tensorferry.Error, match="class and weights with the setting gradients"):
        exporting(model, examples=[A])
    loaded = holding(model, examples=[A], gradients=True, batch_size=2)
    assert_same(loaded.predict(B)["slope"], model.layer.weight.detach())


def test_a_stream_may_use_gradients():
    def descend(x):
        for _ in range(2):
            x = x.detach().requires_grad_()
            x.square().sum().backward()
            yield (x := x - x.grad / 4)

    assert_same(list(holding(descend, gradients=True).stream(A)), [A / 2, A / 4])


MAKE_WITH_AN_OPERATOR = """
import torch
torch.library.define("acme::triple", "(Tensor x) -> Tensor")
torch.library.impl("acme::triple", "default", lambda x: x * 3)
torch.library.register_fake("acme::triple", lambda x: torch.empty_like(x))
class Net(torch.nn.Module):
    def forward(self, x):
        return torch.ops.acme.triple(x)
torch.jit.trace(Net(), torch.ones(1)).save("traced.pt")
torch.export.save(torch.export.export(Net(), (torch.ones(1),)), "exported.pt2")
"""


def test_a_missing_operator_is_named_with_the_way_to_include_it(tmp_path):
    subprocess.run([sys.executable, "-c", MAKE_WITH_AN_OPERATOR], cwd=tmp_path, check=True)
    advice = r"The operator acme::triple is not part of torch.*--extra-file"
    for name in ("traced.pt", "exported.pt2"):
        with pytest.raises(tensorferry.Error, match=advice):
            exporting(tmp_path / name)
    with pytest.raises(InferenceError, match=advice):
        holding(lambda x: torch.ops.acme.triple(x)).predict(A)


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        (lambda x: x @ torch.ones(4), InvalidInput, "The model said"),
        (lambda x: {4: x}[x.shape[1]], InferenceError, "^KeyError"),
        (
            lambda x: x.view(-1, 4) if x.shape[1] == 4 else torch.empty(2**60, dtype=torch.uint8),
            InferenceError,
            "^out of memory",
        ),
    ],
)
def test_a_size_is_blamed_only_if_the_model_complains_of_it(serving, capsys, fault, kind, text):
    [error] = ask(serving(fault, A, batch=1), torch.rand(1, 5))
    with pytest.raises(kind, match=text):
        raise error
    assert "expected float32 [batch, 4]" in str(error)
    assert "Traceback" in "".join(capsys.readouterr())
