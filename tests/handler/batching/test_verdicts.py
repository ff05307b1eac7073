"""The verdict that `pack` stores, and when a worker examines the model again."""

import json

import pytest
import torch

from tensorferry.files.mar import BATCHING_FILE
from tests.handler.batching.test_batching import ZEROS, assert_as_alone, rows
from tests.unseen import unseen


class Counted:
    def __init__(self):
        self.calls = unseen([])

    def __call__(self, x):
        self.calls.append(len(x))
        return {1: x * 2, "more": [(row.sum(), None) for row in x], "state": (x.T, None)}


@pytest.fixture
def restart(serving, tmp_path):
    """Stores what one worker found, as `pack` does, and starts another."""

    def start(changed=(), first=(), example=ZEROS, **options):
        for name, found in serving(Counted(), ZEROS, **dict(first)).runner.findings.items():
            found |= dict(changed) if name == BATCHING_FILE else {}
            (tmp_path / name).write_text(json.dumps(found))
        model = Counted()
        return serving(model, example, **options), model

    return start


@pytest.mark.parametrize("settings", [{}, {"batching": "always"}, {"pad": {"x": 0}}])
def test_a_worker_uses_the_stored_verdict(restart, settings):
    worker, model = restart(first=settings, batch=4, **settings)
    assert len(model.calls) == 4
    assert_as_alone(worker, model, rows(1, 1, 1), passes=1)
    assert not worker.trials
    worker.passes.clear()
    assert_as_alone(worker, model, rows(1, 2, 1), passes=1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"changed": {"version of torch": "2.3.1"}}, "another version of torch"),
        ({"changed": {"kind of device": "cuda"}}, "another kind of device"),
        ({"changed": {"version of the examination": None}}, "another version of the examination"),
        ({"batch": 16}, "a smaller batch size"),
        ({"first": {"batching": "always"}}, "another set of settings"),
        ({"example": torch.zeros(2, 4)}, "another set of examples"),
    ],
)
def test_it_examines_again_where_that_does_not_cover_it(restart, options, reason):
    worker, model = restart(**options)
    assert f"examined again, as the archive's verdict is for {reason}" in worker.notes
    assert "joined and single runs agree" in worker.notes
    assert len(model.calls) > 10
