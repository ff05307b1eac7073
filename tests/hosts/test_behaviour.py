"""What a handler does, whichever host runs it."""

import pytest
import safetensors.torch
import torch

from tensorferry import InferenceError, InvalidInput, TooLarge, encode
from tensorferry.wire.encoder import Message
from tests.served.helpers import eventually
from tests.values import ALL_DTYPES, assert_same, noise

X = torch.arange(6.0).reshape(2, 3)


def test_every_dtype_and_structure_comes_back_as_it_went(models):
    tensors = {str(dtype): noise(dtype, 2, 3) for dtype in ALL_DTYPES}
    value = {"tensors": tensors, "rest": [(1, 2.5), None, b"\0", "é", torch.empty(0, 2)]}
    assert_same(models.probe.predict(("echo", value)), value)


@pytest.mark.parametrize("size", [90_000, 2**21])
def test_large_tensors_by_surprise_and_as_expected(models, size):
    for x in [torch.rand(size) for _ in range(3)]:
        assert torch.equal(models.probe.predict(("echo", x)), x)


def test_hooks_run_in_order_and_finish_sees_the_request(models):
    output = ["sent", "prepare", "forward", "finish"]
    assert models.steps.predict(["sent"]) == {"output": output, "value": ["sent"]}


def test_the_model_runs_in_inference_mode(models):
    status = models.probe.predict(("status", X))
    assert (status["inference_mode"], status["device"]) == (True, "cpu")


def test_numpy_results(models):
    assert_same(models.probe.predict(("numpy", X)), {"array": X.T, "mean": torch.tensor(2.5)})


def test_calls_share_batches_where_there_are_any(models):
    def largest():
        return max(status["batch"] for status in models.probe.together(*[("status",)] * 8))

    assert eventually(lambda: largest() == (4 if models.has_batches else 1))


def test_each_caller_gets_its_own_rows(models, linear):
    requests = [torch.rand(rows, 3) for rows in (1, 2, 5, 1) * 4]
    torch.testing.assert_close(models.linear.together(*requests), [linear(x) for x in requests])


def test_no_caller_gets_the_data_of_another_or_of_the_warmup(models):
    assert models.careless.predict({"x": torch.ones(1, 64), "user": ""})["peak"] == 1
    users = [f"user {number}" if number % 3 else "" for number in range(16)]
    replies = models.careless.together(*({"x": torch.ones(1, 64), "user": u} for u in users))
    assert [reply["user"] or "" for reply in replies] == users

    long = [torch.rand(1, 1000) * number for number in range(1, 17)]
    replies = models.careless.together(*({"x": x, "user": ""} for x in long))
    torch.testing.assert_close([reply["y"] for reply in replies], [x / x.max() for x in long])


def test_a_model_that_reuses_its_output_does_not_cross_answers(models):
    replies = models.probe.together(*(("scratch", number) for number in range(12)))
    assert [reply.tolist() for reply in replies] == [[number] * 3 for number in range(12)]


@pytest.mark.parametrize("hook", ["prepare", "forward", "finish"])
def test_a_failing_hook_fails_one_request(models, hook):
    first, error, *rest = models.steps.together(["a"], [f"fail in {hook}"], ["b"], ["c"])
    assert [reply["output"][0] for reply in (first, *rest)] == ["a", "b", "c"]
    assert (type(error), str(error)) == (InferenceError, f"ZeroDivisionError: {hook}")


@pytest.mark.parametrize(
    ("value", "kind", "cause"),
    [
        (("raise", "bad luck"), InferenceError, "ValueError: bad luck"),
        (("refuse", "too dark"), InvalidInput, "too dark"),
        (("exit", 3), InferenceError, "SystemExit: 3"),
        (("unsendable",), InferenceError, '"odd" is a set'),
        (("zeros", 2**50), TooLarge, "the reply takes 1,125,899,906,842,"),
        ((1,), InvalidInput, "action"),
    ],
)
def test_an_error_names_its_cause_and_costs_nothing_else(models, value, kind, cause):
    worker = models.probe.predict(("status",))["pid"]
    before, error, after = models.probe.together(("echo", 1), value, ("status",))
    assert (before, type(error), after["pid"]) == (1, kind, worker)
    assert cause in str(error)


def test_requests_are_checked_against_the_signature(models):
    [spec] = models.linear.signature().inputs.values()
    assert (spec.dtype, spec.shape) == (torch.float32, ("batch", 3))
    for wrong, cause in [(torch.ones(2, 4), r"\[2, 4\]"), (X.long(), "int64"), ({"y": X}, '"y"')]:
        with pytest.raises(InvalidInput, match=cause):
            models.linear.predict(wrong)


def test_outputs_picks_parts_by_path(models):
    predict, request = models.probe.predict, ("echo", {"a": X, "states": (X + 1, X + 2)})
    assert_same(predict(request, outputs=["states.1", "a"]), {"states.1": X + 2, "a": X})
    assert_same(predict(("echo", X), outputs=["tensor"]), {"tensor": X})
    assert predict(("unsendable",), outputs=["fine"]) == {"fine": 1}
    with pytest.raises(InvalidInput) as error:
        predict(request, outputs=["a", "b"])
    expected = 'no output is named "b"; this model gives "a, states, states.0, states.1"'
    assert str(error.value) == expected


@pytest.mark.parametrize("call", [{"outputs": "a"}, {"outputs": [1]}, {"ask": "else"}])
def test_malformed_call_options_are_refused(models, call):
    with pytest.raises(InvalidInput):
        models.probe.predict(fields={"data": Message(("echo", 1), call).to_bytes()})


def test_messages_that_the_caller_wrote_itself(models, linear):
    for message in (encode(X), safetensors.torch.save({"tensor": X})):
        torch.testing.assert_close(models.linear.predict(fields={"data": message}), linear(X))
    with pytest.raises(InvalidInput, match="cannot read the request"):
        models.linear.predict(fields={"data": encode(X)[:-1]})
    with pytest.raises(InvalidInput, match='key "data"'):
        models.linear.predict(fields={"other": encode(X)})


def test_a_generator_streams_or_comes_as_a_list(models):
    values = [X, "word", torch.rand(2**19), None]
    assert_same(list(models.probe.stream(("yield", values))), values)
    assert_same(models.probe.predict(("yield", values)), values)
    assert_same(list(models.probe.stream(("echo", X))), [X])


def test_a_stream_gives_its_values_up_to_an_error(models):
    stream = models.probe.stream(("yield", [1, 2, ("raise", "no luck")]))
    assert [next(stream), next(stream)] == [1, 2]
    with pytest.raises(InferenceError, match="no luck"):
        next(stream)


def test_a_stream_that_is_left_is_closed(models):
    stream = models.probe.stream(("endless", 0.01))
    assert [int(next(stream)[0]) for _ in range(3)] == [0, 1, 2]
    stream.close()
    assert models.probe.predict(("kept",))[0] == "closed"
