import numpy as np
import pytest
import torch
import transformers
from torch import nn

from demo.pose import network
from tensorferry import Error, InvalidInput, Signature, Spec, TensorHandler, load
from tensorferry.wire.signature import constant_spec, signature_from_plain, signature_to_plain
from tests.values import assert_same

IMAGE = {"image": Spec(torch.float32, ("batch", 3, 32, 24))}


def around(model, *examples, declared=None, **settings):
    """Loads a live model. `passes` has the arguments of each later pass."""

    class Handler(TensorHandler):
        inputs = declared

        def load(self, model_dir):
            return model

    loaded = load(Handler, examples=examples, **settings)
    loaded.passes, forward = [], loaded.handler.forward
    loaded.handler.forward = lambda *a, **k: loaded.passes.append((a, k)) or forward(*a, **k)
    return loaded


def ask(model, *values):
    """Each request's value or error."""

    def outcome(value):
        try:
            return model.predict(value)
        except Error as error:
            return error

    return list(map(outcome, values))


def refusal(loaded, value):
    [error] = ask(loaded, value)
    assert isinstance(error, InvalidInput), error
    assert not loaded.passes
    return str(error)


def test_the_message_gives_expected_and_received():
    inputs = {"image": Spec(torch.float32, ("batch", 512, 768, 1))}
    message = refusal(
        around(torch.relu, declared=inputs), torch.zeros(1, 512, 768, dtype=torch.uint8)
    )
    assert message.startswith(
        'input "image": expected float32 [batch, 512, 768, 1] (1,572,864 bytes a row), '
        "got uint8 [1, 512, 768]"
    )


@pytest.mark.parametrize(
    ("value", "hints"),
    [
        (torch.zeros(3, 32, 24), ["batch axis is missing"]),
        (torch.zeros(1, 32, 24, 3), ["HWC"]),
        (np.zeros((1, 3, 32, 24)), ["NumPy makes float64"]),
        (np.zeros((32, 24, 3), np.uint8), ["raw pixels", "HWC", "batch axis is missing"]),
        (torch.zeros(1, 1, 3, 32, 24), ["one axis too many"]),
        ([[1.0]], ["got list", "Make it a tensor"]),
        (None, ["got None"]),
        ((1, 2), ["at most 1 inputs"]),
    ],
)
def test_the_usual_slips_get_a_hint(value, hints):
    message = refusal(around(torch.relu, declared=IMAGE), value)
    assert all(hint in message for hint in hints), message


def test_missing_and_surplus_names_come_together_with_other_faults():
    loaded = around(lambda ids, mask, extra=None: ids, (torch.ones(1, 2), torch.ones(1, 2)))
    message = refusal(loaded, {"ids": torch.ones(2), "maks": 1, "other": 2})
    assert 'missing "mask"; surplus "maks", "other" (did you mean "mask"?)' in message
    assert 'input "ids": expected float32 [batch,' in message


def test_a_named_axis_has_one_size():
    inputs = {n: Spec(torch.float32, ("batch", "tokens")) for n in "ab"}
    loaded = around(lambda a, b: a, declared=inputs)
    assert 'Tokens is 3 here but 2 in "a"' in refusal(loaded, (torch.ones(1, 2), torch.ones(1, 3)))


def test_declared_names_need_not_be_the_models():
    x = torch.rand(2, 3, 32, 24)
    assert_same(ask(around(nn.ReLU(), declared=IMAGE), {"image": x}, x), [x, x])


def test_optional_inputs():
    inputs = {"a": Spec(str), "b": Spec(torch.int64, (), optional=True)}
    loaded = around(lambda a, b=None: a, declared=inputs)
    assert "expected int64 []" in refusal(loaded, ("x", torch.ones(())))
    assert ask(loaded, "x", ("y", None), {"a": "z", "b": torch.tensor(1)}) == ["x", "y", "z"]


def test_examples_give_dtypes_and_shapes():
    assert str(around(network(), torch.zeros(1, 3, 32, 24)).signature()).splitlines() == [
        "input   input   float32 [batch, 3, *, *]",
        "output  tensor  float32 [batch, 17, *, *]",
    ]


def test_axes_that_change_together_share_a_name():
    loaded = around(lambda a, b: {"sum": a + b}, (torch.ones(1, 6), torch.ones(1, 6)))
    tied = Spec(torch.float32, ("batch", "dim1"))
    assert (loaded.signature().inputs, loaded.signature().outputs) == (
        {"a": tied, "b": tied},
        {"sum": tied},
    )


def test_examples_forbid_no_size_that_the_model_accepts():
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    loaded = around(model, torch.zeros(1, 6, 6))
    assert loaded.signature().inputs["input"].shape == ("batch", 6, 6)
    accepted, error = ask(loaded, torch.zeros(3, 4, 9), torch.zeros(1, 5, 5))
    assert accepted.shape == (3, 2)
    assert isinstance(error, InvalidInput)
    assert "expected float32 [batch, 6, 6] (144 bytes a row), got float32 [1, 5, 5]" in str(error)


def test_examples_forbid_no_rank_or_number_that_the_model_accepts():
    model, x = nn.Linear(4, 2), torch.rand(1, 5, 4)
    loaded = around(lambda x, t: model(x) / t, (torch.zeros(1, 4), 1))
    assert_same(ask(loaded, (x, 0.5)), [model(x) / 0.5])


def test_a_guessed_signature_still_hints_at_slips():
    loaded = around(nn.Conv2d(3, 2, 1), torch.zeros(1, 3, 8, 8))
    assert "batch axis is missing" in refusal(loaded, torch.zeros(3, 8, 8))
    assert "HWC" in refusal(loaded, torch.zeros(1, 8, 8, 3))
    [error] = ask(loaded, torch.zeros(1, 1, 3, 8, 8))
    assert isinstance(error, InvalidInput)
    assert "one axis too many" in str(error)


@pytest.mark.parametrize(
    ("dtype", "hint"), [(torch.float64, "NumPy makes float64"), (torch.uint8, "raw pixels")]
)
def test_an_example_of_the_wrong_dtype_gets_a_hint(dtype, hint):
    with pytest.raises(Error, match=f"example-1 failed.*{hint}"):
        around(nn.Linear(4, 2), torch.zeros(1, 4, dtype=dtype))


def test_examples_that_differ_widen_the_signature():
    loaded = around(lambda x, y=None: 0, {"x": b"a", "y": torch.ones(2)}, {"x": "a"})
    assert loaded.signature().inputs["x"] == Spec()
    assert loaded.signature().inputs["y"].optional


def test_nested_inputs_are_checked_by_path():
    state = torch.zeros(1, 1, 2)
    loaded = around(nn.LSTM(4, 2, batch_first=True), (torch.zeros(1, 3, 4), (state, state)))
    assert 'input "hx.1": expected float32 [1, batch, 2]' in refusal(
        loaded, (torch.zeros(1, 3, 4), (state, state.double()))
    )


def test_a_hugging_face_model_does_not_swallow_a_mistyped_name():
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=11)
    loaded = around(transformers.GPT2LMHeadModel(config).eval())
    ids = torch.ones(1, 2, dtype=torch.int64)
    assert 'did you mean "attention_mask"' in refusal(
        loaded, {"input_ids": ids, "atention_mask": ids}
    )


def test_another_method_with_fixed_keywords():
    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=8, vocab_size=11, eos_token_id=None
    )
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2]])
    loaded = around(model, ids, method="generate", kwargs={"max_new_tokens": 3})
    assert 'surplus "max_new_tokens"' in refusal(loaded, {"inputs": ids, "max_new_tokens": 99})
    assert_same(ask(loaded, ids), [model.generate(ids, max_new_tokens=3)])


def test_half_precision_takes_the_same_requests():
    model, x = nn.Linear(4, 2), torch.rand(1, 4)
    loaded = around(model, x, dtype="bfloat16")
    assert_same(ask(loaded, x), [model(x.bfloat16())])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methd": "x"}, 'no setting "methd".*did you mean "method"'),
        ({"method": "forwrd"}, 'did you mean "forward"'),
        ({"dtype": "half"}, "expected one of float16"),
        ({"batching": False}, "expected one of auto"),
        ({"kwargs": {"inputt": 1}}, 'did you mean "input"'),
        ({"pad": {"x": "zero"}}, "a number"),
        ({"inputs": {"x": {"dtype": "flaot32"}}}, 'did you mean "float32"'),
        ({"inputs": {"x": {"shape": 3}}}, 'setting "inputs"'),
    ],
)
def test_a_mistaken_setting_fails_the_load(settings, message):
    with pytest.raises(Error, match=message):
        around(nn.ReLU(), **settings)


def test_a_signature_survives_the_wire():
    state = Spec(tuple, parts={"0": Spec(torch.bfloat16, (2, "batch", None)), "1": Spec(bool)})
    inputs = {"state": state, "mask": Spec(torch.bool, (), optional=True), "raw": Spec(bytes)}
    inputs |= {"scale": constant_spec(0.5), "absent": constant_spec(None)}
    signature = Signature(inputs, {"y": Spec()}, {"batch": (1, None)}, True, True)
    assert signature_from_plain(signature_to_plain(signature)) == signature
