import itertools

import pytest
import torch

import tensorferry


def test_results_are_in_order_and_the_source_is_read_only_so_far_ahead(client):
    read = []

    def requests():
        for number in itertools.count():
            read.append(number)
            yield "echo", number

    results = client.map("probe", requests(), in_flight=3)
    assert read == []
    for number, result in zip(range(50), results, strict=False):
        assert result == number
        assert len(read) <= number + 3


def test_several_are_in_flight(client):
    statuses = client.map("batched", [("status",)] * 8, in_flight=4)
    assert [status["batch"] for status in statuses] == [4] * 8


def test_a_source_may_reuse_its_buffer(client):
    frame = torch.zeros(100_000)
    results = client.map("probe", (("echo", frame.fill_(number)) for number in range(40)))
    assert [result.unique().tolist() for result in results] == [[n] for n in range(40)]


def test_an_items_error_is_raised_in_its_turn_or_returned(client):
    requests = [("echo", 0), ("raise", "no luck"), {1, 2}, ("echo", 3)]
    results = client.map("probe", requests)
    assert next(results) == 0
    with pytest.raises(tensorferry.InferenceError, match=r"(?s)no luck.*item 1"):
        next(results)
    results = client.map("probe", requests, return_errors=True)
    kinds = [int, tensorferry.InferenceError, tensorferry.EncodeError, int]
    assert list(map(type, results)) == kinds


def test_a_failing_source_loses_no_earlier_result(client):
    def requests():
        yield from [("sleep", 0.1), ("echo", 1)]
        raise OSError("the disk has gone")

    results = client.map("probe", requests(), return_errors=True)
    assert [next(results), next(results)] == [None, 1]
    with pytest.raises(OSError, match="the disk has gone"):
        next(results)


def test_the_progress_bar_counts_on_stderr(client, capsys):
    assert list(client.map("probe", [("echo", 1)] * 5, progress=True)) == [1] * 5
    output = capsys.readouterr()
    assert "5/5" in output.err
    assert not output.out


def test_nothing_to_map_and_mistakes(client):
    assert list(client.map("probe", [])) == []
    with pytest.raises(ValueError, match="in_flight"):
        client.map("probe", [], in_flight=0)
    with pytest.raises(TypeError, match="use predict"):
        client.map("probe", {"x": 1})
