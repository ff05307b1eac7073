"""What counts as state, and what a session can carry."""

import collections
import dataclasses
import hashlib
import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tensorferry
from tensorferry import Error, InferenceError, InvalidInput, SessionLost, decode, encode
from tensorferry.worker.handler import runner_of
from tests.compat import TRACING_ONNX_EXPORTER
from tests.handler import test_state as kinds
from tests.handler.test_state import ONES, SEVENS, holding
from tests.sessions.helpers import chunks_of, own_cell
from tests.sessions.models import HIDDEN, WIDTH, Cell
from tests.values import assert_same

CELL_EXAMPLE = torch.zeros(1, WIDTH), torch.zeros(1, HIDDEN)


def assert_kept_apart(loaded, new_model, requests=None):
    """The loaded model and two of its sessions take turns."""
    callers = [loaded, loaded.session(), loaded.session()]
    copies = [new_model() for _ in callers]
    for step in range(12):
        for index, (caller, own) in enumerate(zip(callers, copies)):
            x = requests(step, index) if requests else torch.tensor([step % 5, index + 1.0])
            with torch.no_grad():
                assert_same(caller.predict(x), own(x.clone()))


def has_state(loaded):
    return runner_of(loaded.handler).swaps_state


class Sum:
    """With an example of zeros, nothing seems to change."""

    def __init__(self):
        self.total = np.zeros(2, np.float32)

    def __call__(self, x):
        self.total += x.numpy()
        return torch.tensor(self.total)


class FirstFrame(nn.Module):
    template = None

    def forward(self, x):
        if self.template is None:
            self.template = x.clone()
        return x - self.template


class EveryTenth(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (self.calls % 10 == 0)


@dataclasses.dataclass
class Track:
    place: torch.Tensor
    age: int = 0


class Tracker:
    def __init__(self):
        self.tracks, self.seen, self.latest = {}, collections.defaultdict(list), None

    def __call__(self, x):
        if self.latest:
            self.latest.age += 1  # which is also one of the tracks
        self.latest = self.tracks.setdefault(int(x[0]), Track(x.clone()))
        self.seen[int(x[1])].append(np.float32(x[0]))
        ages = [track.age for track in self.tracks.values()]
        return {"ages": ages, "seen": sum(map(len, self.seen.values()))}


@pytest.mark.parametrize(
    "kind",
    [
        *(kinds.Rolling, kinds.Reassigned, kinds.Attribute, kinds.Parameter, kinds.Queue),
        *(kinds.Lazy, kinds.InARecord, kinds.on_the_class, kinds.in_a_closure),
        *(Sum, FirstFrame, EveryTenth, Tracker),
    ],
)
def test_state_is_found_wherever_it_lies(kind):
    loaded = holding(kind(), examples=[torch.zeros(2)])
    assert has_state(loaded)
    assert_kept_apart(loaded, kind)


@pytest.mark.parametrize("form", ["scripted", "exported"])
def test_also_in_a_graph(form):
    kind = kinds.Attribute if form == "scripted" else kinds.Rolling
    model = torch.jit.script(kind()) if form == "scripted" else kind()
    options = {"examples": [SEVENS], "inputs": {"x": tensorferry.Spec(torch.float32, (2,))}}
    assert_kept_apart(tensorferry.load(tensorferry.TensorHandler, model=model, **options), kind)


def test_a_language_models_cache_is_carried():
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=9)
    gpt = transformers.GPT2LMHeadModel(config).eval()

    class Chat:
        cache = None

        def __call__(self, ids):
            output = gpt(ids, past_key_values=self.cache, use_cache=True)
            self.cache = output.past_key_values
            return output.logits

    loaded = holding(Chat(), examples=[torch.tensor([[1, 2, 3]])])
    assert_kept_apart(loaded, Chat, lambda step, index: torch.tensor([[step % 9, index]]))


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * 2


class Remembers:
    def __init__(self):
        self.answers = {}

    def __call__(self, x):
        return self.answers.setdefault(tuple(x.tolist()), x * 2)


class Draws(Counts):
    def __init__(self):
        super().__init__()
        self.own = np.random.default_rng()

    def forward(self, x):
        return super().forward(x) + torch.rand(2) + self.own.random() + random.random()


class Timed(Counts):
    def forward(self, x):
        return {"y": super().forward(x), "at": time.time_ns()}


@pytest.mark.parametrize("kind", [Counts, Remembers, Draws, Timed, kinds.MergesOnce])
def test_a_counter_a_cache_chance_and_the_time_are_not_state(kind):
    loaded = holding(kind(), examples=[SEVENS])
    assert not has_state(loaded)
    assert not runner_of(loaded.handler).keeps_state
    loaded.session().predict(ONES)


def test_a_session_keeps_apart_what_no_example_has_changed():
    class Alarms(nn.Module):
        alarms = 0

        def forward(self, x):
            if x[0] == 3:
                self.alarms += 1
            return self.alarms

    assert_kept_apart(holding(Alarms(), examples=[SEVENS]), Alarms)


class Digest:
    def __init__(self):
        self.digest = hashlib.sha256()

    def __call__(self, x):
        self.digest = self.digest.copy()
        self.digest.update(x.numpy())
        return self.digest.hexdigest()


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        (Digest, '"self.model.digest" holds a HASH'),
        (kinds.Sums, "too large"),
        (kinds.Hidden, "iterator"),
    ],
)
def test_state_that_cannot_be_carried(kind, why):
    class Handler(tensorferry.TensorHandler):
        def load(self, model_dir):
            return kind()

    with pytest.raises(InvalidInput, match=f"cannot carry that state: .*{why}.*state: shared"):
        tensorferry.load(Handler, examples=[SEVENS]).session()


def test_pack_refuses_it(tmp_path):
    class Numbers(tensorferry.TensorHandler):
        def load(self, model_dir):
            numbers = itertools.count()
            return lambda x: next(numbers)

    with pytest.raises(Error, match=r"cannot carry that state: .*iterator.*state: shared"):
        tensorferry.pack(None, name="n", handler=Numbers, examples=[ONES], store=tmp_path)


def test_a_call_that_leaves_what_cannot_be_carried_fails_alone():
    class Locks(EveryTenth):
        def forward(self, x):
            answer = super().forward(x), self.calls
            self.calls = threading.Lock() if x[0] < 0 else self.calls
            return answer

    session = holding(Locks(), examples=[SEVENS]).session()
    with pytest.raises(InferenceError, match=r"left a lock in .self\.model\.calls"):
        session.predict(-ONES)
    assert session.predict(ONES)[1] == 1


def test_a_failed_call_leaves_the_loaded_model_as_it_was():
    class Picky(kinds.Rolling):
        def forward(self, x):
            history = super().forward(x)
            assert x[0] >= 0
            return history

    loaded = holding(Picky(), examples=[SEVENS])
    with pytest.raises(InferenceError):
        loaded.predict(-ONES)
    assert loaded.predict(ONES).tolist() == [0, 0, 0, 0, 1, 1]


def test_without_an_example_there_are_no_sessions():
    with pytest.raises(InvalidInput, match="no example"):
        holding(kinds.Rolling()).session()


@pytest.mark.parametrize("form", ["exported", "onnx"])
def test_declared_state_in_a_graph(form, tmp_path):
    model = Cell().eval()
    if form == "onnx":
        names = {"input_names": ["x", "h"], "output_names": ["y", "next"], **TRACING_ONNX_EXPORTER}
        torch.onnx.export(model, CELL_EXAMPLE, model := tmp_path / "cell.onnx", **names)
    options = {"model": model, "examples": [CELL_EXAMPLE], "state": {"h": "next"}}
    loaded = tensorferry.load(tensorferry.TensorHandler, **options)
    session = loaded.session()
    answers = [(loaded.predict(a), session.predict(b)) for a, b in zip(*map(chunks_of, (0, 1)))]
    torch.testing.assert_close(answers, list(zip(own_cell(chunks_of(0)), own_cell(chunks_of(1)))))


def test_declared_state_may_be_a_tuple_and_come_first():
    lstm = nn.LSTM(WIDTH, HIDDEN).requires_grad_(False)
    state = (torch.zeros(1, HIDDEN),) * 2
    examples = [(state, torch.zeros(1, WIDTH))]
    loaded = holding(lambda both, x: lstm(x, both), examples=examples, state={"both": 1})
    for chunk in chunks_of(0):
        y, state = lstm(chunk, state)
        torch.testing.assert_close(loaded.predict(chunk), (y, state))


@pytest.mark.parametrize(
    ("state", "error"),
    [
        ({"hh": "next"}, 'gives no "hh" \\(did you mean "h"'),
        ({"h": "nxt"}, 'no output is named "nxt"'),
        ({"h": "y"}, "with the state that it has left"),
        ("mine", "expected shared, or the output that feeds each input"),
        ({}, "expected shared"),
    ],
)
def test_a_mistake_in_the_declaration(state, error):
    with pytest.raises(Error, match=error):
        holding(Cell().eval(), examples=[CELL_EXAMPLE], state=state)


def rewritten(state, change):
    """As docs/protocol.md lays it out."""
    body = encode(change(*decode(state[32:])))
    return state[:16] + hashlib.sha256(body).digest()[:16] + body


def tensor(dtype, shape, size):
    return "tensor", dtype, shape, True, bytes(size)


@pytest.mark.parametrize(
    ("found", "error"),
    [
        ([], "expected 1 values"),
        ([tensor("int64", (6,), 48)], "never keeps"),
        ([tensor("float32", (2**40,), 24)], "do not make a tensor"),
        ([("object", "Popen", [], [], [], [])], "never keeps"),
        ([("known", "eval")], "KeyError"),
    ],
)
def test_found_state_from_a_client_is_checked(found, error):
    loaded = holding(kinds.Attribute(), examples=[SEVENS])
    session = loaded.session()
    session.predict(ONES)
    good = session._state._state
    for state, kind, text in [
        (rewritten(good, lambda declared, _: (declared, found)), InvalidInput, error),
        (good[:-1], InvalidInput, "damaged"),
        (b"x" + good, SessionLost, "another archive"),
    ]:
        session._state._state = state
        with pytest.raises(kind, match=text):
            session.predict(ONES)
    assert_kept_apart(loaded, kinds.Attribute)


def test_declared_state_from_a_client_is_checked_as_its_input():
    session = holding(Cell().eval(), examples=[CELL_EXAMPLE], state={"h": "next"}).session()
    session.predict(CELL_EXAMPLE[0])
    wrong = [tensor("int64", (1, HIDDEN), 8 * HIDDEN)]
    session._state._state = rewritten(session._state._state, lambda _, found: (wrong, found))
    with pytest.raises(InvalidInput, match=r'"h".*float32'):
        session.predict(CELL_EXAMPLE[0])
