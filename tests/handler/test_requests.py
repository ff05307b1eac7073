import json
import math
import socket

import pytest
import safetensors.torch
import torch

from benchmarks.loader import Worker
from tensorferry import Error, InferenceError, InvalidInput, TooLarge, encode
from tensorferry.protocol import deadlines
from tensorferry.protocol.clocks import STAMP
from tests.compat import zip_equal
from tests.handler.asking import ask, outcome
from tests.paths import PROBE
from tests.values import assert_same

X = torch.arange(6.0).reshape(2, 3)


def test_dicts_are_keywords_tuples_are_positions_and_the_rest_is_one_argument(subclass):
    worker = subclass("def forward(self, *args, **kwargs): return args, kwargs")
    replies = ask(worker, {"a": X, "b": [1]}, (X, 2), [X, 2], None, {"tensor": X})
    expected = [((), {"a": X, "b": [1]}), ((X, 2), {}), (([X, 2],), {}), ((None,), {}), ((X,), {})]
    assert_same(replies, expected)
    [reply] = worker.batch(safetensors.torch.save({"tensor": X}))
    assert_same(outcome(reply), ((X,), {}))


def test_examples_run_before_serving_and_a_failing_one_fails_the_load(subclass):
    body = """
        from tests.unseen import unseen
        seen = unseen([])
        def examples(self): return {}
        def forward(self, x): self.seen.append(1 / x)
    """
    seen = subclass(body.format([1, 2])).handler.seen
    assert min(seen.count(1.0), seen.count(0.5)) >= 3
    with pytest.raises(Error, match=r"example 2.*ZeroDivisionError"):
        subclass(body.format([1, 0]))


def test_each_request_in_a_batch_gets_its_own_answer_or_error(probe):
    requests = [("raise", "bad luck"), ("refuse", "too dark"), ("exit", 3), ("unsendable",)]
    replies = probe.batch(encode(("echo", X)), b"[1.0, 2.0]", *map(encode, requests), encode("x"))
    good, *errors = map(outcome, replies)
    assert_same(good, X)
    expected = [
        (InvalidInput, "JSON or list text"),
        (InferenceError, "ValueError: bad luck"),
        (InvalidInput, "too dark"),
        (InferenceError, "SystemExit: 3"),
        (InferenceError, '"odd" is a set'),
        (InferenceError, "do_x"),
    ]
    for number, (error, (kind, cause)) in enumerate(zip_equal(errors, expected), 1):
        assert type(error) is kind
        assert cause in str(error)
        assert error.request_id == f"request-{number}"


def test_a_prepare_that_reuses_its_buffer_does_not_cross_inputs(subclass):
    worker = subclass("""
        buffer = torch.zeros(2, 3)
        def prepare(self, value): return self.buffer.copy_(value)
        def forward(self, x): return x
    """)
    assert_same(ask(worker, X, X + 1), [X, X + 1])


def test_any_mapping_from_prepare_is_keywords(subclass):
    worker = subclass("""
        def prepare(self, value): return __import__("collections").UserDict(b=value)
        def forward(self, a=0, b=0): return a, b
    """)
    assert ask(worker, 1) == [(0, 1)]


def test_the_reply_limit_is_exact_and_binds_errors_too(tmp_path, monkeypatch):
    limit = len(encode(torch.zeros(500, dtype=torch.uint8)))
    monkeypatch.setenv("TS_MAX_RESPONSE_SIZE", str(limit))
    requests = [("zeros", 500), ("zeros", 501), ("zeros", 2**50), ("raise", "\U0001f600" * 10**6)]
    replies = Worker(tmp_path, PROBE).batch(*map(encode, requests))
    assert max(map(len, replies)) == limit
    kinds = [type(outcome(reply)) for reply in replies]
    assert kinds == [torch.Tensor, TooLarge, TooLarge, InferenceError]


def test_the_traceback_goes_to_the_log_with_the_callers_text_as_text(probe, capsys):
    text = "x\n[PID]1\r[METRICS]a\u2028[PID]2\x85[PID]3\x1b[2J\ud800"
    [reply] = probe.batch(encode(("raise", text)))
    assert json.loads(reply)["error"] == f"ValueError: {text[:-1]}\\ud800"
    lines = capsys.readouterr().err.splitlines()
    assert any("in do_raise" in line for line in lines)
    assert all(line.startswith("tensorferry: ") and line.isprintable() for line in lines)


def test_an_exception_that_cannot_be_printed(subclass):
    worker = subclass("""
        def forward(self, x): raise type("Mute", (Exception,), {"__str__": lambda self: 1 / 0})
    """)
    assert str(ask(worker, 1)[0]).startswith("Mute: ")


def test_a_failed_device_fails_the_batch_and_retires_the_worker(probe):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        probe.connect(ours)
        errors = ask(probe, ("echo", X), ("lose_device",))
        assert all("device-side assert" in str(error) for error in errors)
        ours.settimeout(5)
        assert ours.recv(1) == b""


def test_finish_gets_the_request_as_it_came(serving):
    body = "def finish(self, output, value): return output, value"
    worker = serving(lambda x: x.div_(2), torch.ones(1, 2), body=body)
    for count in (1, 3):
        for output, value in ask(worker, *[torch.ones(1, 2)] * count):
            assert (output.tolist(), value.tolist()) == ([[0.5, 0.5]], [[1, 1]])


@pytest.mark.parametrize("batching", ["auto", "always"])
def test_a_generator_never_shares_a_pass(serving, batching):
    body = "def forward(self, x): yield from (x, x + 1)"
    worker = serving(None, torch.ones(1, 2), body=body, batching=batching)
    assert "run alone: forward is a generator" in worker.notes
    replies = ask(worker, torch.zeros(1, 2), torch.ones(1, 2))
    assert [[int(value.max()) for value in reply] for reply in replies] == [[0, 1], [1, 2]]


def test_deadlines_need_no_agreement_between_clocks(monkeypatch):
    def arriving(at, sent, timeout):
        monkeypatch.setattr(deadlines.time, "monotonic", lambda: at)
        return known.of(STAMP.pack(b"clock", sent, sent + timeout))[1] - at

    known = deadlines.Deadlines()
    assert arriving(at=50, sent=9000, timeout=3) == 3
    assert arriving(at=60, sent=9005, timeout=3) == pytest.approx(-2, abs=0.02)  # queued for 5 s
    # A day later, the caller's clock has lost a minute.
    assert arriving(at=86_460, sent=95_350, timeout=3) == 3
    assert known.of(b"not a stamp") == known.of(STAMP.pack(b"x", math.nan, 1)) == (None, math.inf)
