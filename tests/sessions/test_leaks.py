"""State that is hard to see, and state from a client that could harm other callers."""

import pytest
import torch
from torch import nn

import tensorferry
from benchmarks.loader import Worker
from tensorferry import InferenceError, InvalidInput, encode
from tests.compat import needs_torch
from tests.handler.asking import ask
from tests.handler.test_aot import quick_builds  # noqa: F401
from tests.handler.test_state import ONES, SEVENS, holding
from tests.paths import TENSOR_HANDLER
from tests.sessions.helpers import archive_of
from tests.sessions.test_finding import assert_kept_apart, has_state, rewritten, tensor


class SlowMean(nn.Module):
    """A few calls move its answer by less than another kernel's rounding would."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x):
        self.mean.add_((x - self.mean) * 1e-6)
        return x * 0 + 1 + self.mean


def test_an_answer_that_drifts_shows_state():
    loaded = holding(SlowMean(), examples=[SEVENS])
    assert has_state(loaded)
    assert_kept_apart(loaded, SlowMean)


def test_a_cache_that_only_changes_the_rounding_is_not_state():
    class Cached(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x + 1e-5 * (self.calls > 1)

    assert not has_state(holding(Cached(), examples=[SEVENS]))


def test_a_session_carries_a_large_value_that_shows_in_no_examples_answer():
    class Recorder(nn.Module):
        def __init__(self):
            super().__init__()
            self.heard = torch.zeros(2**15)

        def forward(self, x):
            self.heard += x[1]
            return self.heard[:2] * (x[0] == 3)

    assert_kept_apart(holding(Recorder(), examples=[SEVENS]), Recorder)


class Rare:
    """No example takes its branches."""

    def __init__(self):
        self.by_method, self.by_item, self.by_slice = (torch.zeros(2) for _ in range(3))
        self.by_key, self.by_name = {}, 0

    def __call__(self, x):
        if x[0] == 3:
            self.by_method.add_(x)
            self.by_item[0] += 1
            self.by_slice[1:] = x[1]
            self.by_key[int(x[1]) + 1] = None
            self.by_name += 1
        return self.by_method + self.by_item + self.by_slice + len(self.by_key) + self.by_name


def test_a_session_keeps_apart_what_the_code_changes_in_place():
    assert_kept_apart(holding(Rare(), examples=[SEVENS]), Rare)


@needs_torch("2.9", "AOTInductor packages")
def test_state_in_compiled_code_is_refused_unless_it_is_shared(tmp_path, monkeypatch):
    program = torch.export.export(SlowMean(), (ONES,))
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    (tmp_path / "example-1.safetensors").write_bytes(encode(SEVENS))
    worker = Worker(tmp_path, TENSOR_HANDLER, serializedFile="m.pt2")
    [error] = ask(worker, ONES)
    assert isinstance(error, InvalidInput)
    assert "AOTInductor" in str(error)
    assert "state: shared" in str(error)

    monkeypatch.setenv("TENSORFERRY_SHARED_STATE", worker.handler.context.model_name)
    worker, own = Worker(tmp_path, TENSOR_HANDLER, serializedFile="m.pt2"), SlowMean()
    for _ in range(2):
        torch.testing.assert_close(ask(worker, ONES), [own(ONES)], rtol=2e-7, atol=0)


@pytest.mark.parametrize("used", ["log", "cell"])
def test_call_model_is_outside_any_session_as_on_a_server(used, tmp_path):
    class Caller(tensorferry.TensorHandler):
        def load(self, model_dir):
            return lambda value: self.call_model(used, value)

    config = "{tensorferry: {state: {h: next}}}" if used == "cell" else "{}"
    archive_of(tmp_path, used, config).rename(tmp_path / f"{used}.mar")
    loaded = tensorferry.load(Caller, uses=[used], store=tmp_path)
    with pytest.raises(InferenceError, match=f'"{used}" has state.*state: shared'):
        loaded.predict("a" if used == "log" else torch.zeros(1, 4))


class Window(nn.Module):
    """Two of its tensors share their memory."""

    def __init__(self):
        super().__init__()
        self.whole, self.notes = torch.zeros(4), []
        self.head = self.whole[:2]

    def forward(self, x):
        self.notes.append(1)
        self.head.add_(x)
        return self.whole + len(self.notes)


def with_state(loaded, label, node):
    session = loaded.session()
    session.predict(ONES)
    index = loaded._host.runner.sessions.found.labels.index(f"self.model.{label}")

    def change(declared, found):
        return declared, [node(i) if i == index else each for i, each in enumerate(found)]

    session._state._state = rewritten(session._state._state, change)
    return session


def test_a_clients_state_of_another_shape_leaves_no_trace():
    loaded = holding(Window(), examples=[SEVENS])
    with_state(loaded, "whole", lambda _: tensor("float32", (5,), 20)).predict(ONES)
    assert_kept_apart(loaded, Window)


def doubling(first):
    """Each tuple holds the one before it twice, so hashing the last would take 2**23 steps."""
    pairs = [("tuple", [("again", first + n)] * 2) for n in range(23)]
    return "list", [("tuple", []), *pairs, ("set", [("again", first + 23)])]


@pytest.mark.parametrize(
    ("node", "error"),
    [
        (doubling, "repeats"),
        (lambda _: ("list", [tensor("uint8", (2**20, "text"), 0)]), "not a shape"),
        (lambda _: ("list", [tensor("uint8", (1,) * 1000, 1)]), "not a shape"),
    ],
    ids=["repeats", "text", "axes"],
)
def test_a_small_state_cannot_stand_for_a_huge_one(node, error):
    loaded = holding(Window(), examples=[SEVENS])
    with pytest.raises(InvalidInput, match=error):
        with_state(loaded, "notes", node).predict(ONES)
