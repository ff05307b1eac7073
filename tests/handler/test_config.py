"""What pack makes of a model's YAML."""

import pytest

from tensorferry import Error
from tensorferry.archive.config import model_config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"startupTimeout": "10m"},
            'startupTimeout: expected a whole number of seconds, got "10m"',
        ),
        ({"maxBatchDelay": 0.5}, "whole number of milliseconds"),
        ({"useVenv": "yes please"}, "expected true or false"),
        ({"batchsize": 8}, 'did you mean "batchSize"'),
        ({"max_batch_delay": 8}, 'did you mean "maxBatchDelay"'),
        ({"minWorker": 2}, 'did you mean "minWorkers"'),
        ({"tensorfery": {}}, 'did you mean "tensorferry"'),
        ({"method": "score"}, "move it into the tensorferry: section"),
        ({"tensorferry": {"batchSize": 8}}, "move it out of the tensorferry: section"),
    ],
)
def test_a_slip_is_refused(config, message):
    with pytest.raises(Error, match=message):
        model_config(config, None, {})


def test_a_handlers_own_keys_are_kept():
    own = {"handler": {"batchsize": 2}, "maxTokens": 5, "input": {}, "pt2": "inductor", 7: None}
    assert own.items() <= model_config(own, None, {}).items()
