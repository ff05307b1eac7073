"""Triton's flat tensors against models that take more than tensors."""

import json

import pytest
import torch

from tensorferry.interop.triton.bodies import Request, RequestedOutput, read_response, write_request


def infer(worker, *outputs, **inputs):
    body, size = write_request(Request(inputs, outputs, binary_data_output=True))
    headers = {"inference-header-content-length": str(size), "url_path": "v2/models/model/infer"}
    [reply] = worker.batch(body, headers=headers)
    return (
        json.loads(reply)
        if reply.startswith(b'{"error')
        else read_response(memoryview(reply), None).outputs
    )


def test_nested_inputs_and_outputs_go_by_their_paths(serving):
    lstm, x, state = (
        torch.nn.LSTM(2, 3),
        torch.rand(4, 1, 2),
        (torch.rand(1, 1, 3), torch.rand(1, 1, 3)),
    )
    worker = serving(lstm, (x, state))
    output, (hidden, cell) = lstm(x, state)
    answer = infer(worker, **{"input": x, "hx.1": state[1], "hx.0": state[0]})
    torch.testing.assert_close(answer, {"0": output, "1.0": hidden, "1.1": cell})
    assert 'missing "hx.1"' in infer(worker, **{"input": x, "hx.0": state[0]})["error"]


def test_text_bytes_and_numbers(serving):
    def model(words, jpeg, title, count):
        return repr((words, jpeg, title, count))

    worker = serving(model, {"words": ["a"], "jpeg": b"\xff", "title": "t", "count": 1})
    sent = {
        "words": [b"caf\xc3\xa9", b"b"],
        "jpeg": [b"\xff"],
        "title": [[b"x"]],
        "count": torch.tensor([3]),
    }
    assert infer(worker, **sent) == {"tensor": [repr((["café", "b"], b"\xff", "x", 3)).encode()]}
    assert '"title": expected UTF-8' in infer(worker, **sent | {"title": [b"\xff"]})["error"]


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"Content-Encoding": "br"}, "gzip or deflate"),
        ({"Content-Encoding": "gzip"}, "cannot read the request"),
        ({"Inference-Header-Content-Length": "-1"}, "to be a size"),
        ({"Inference-Header-Content-Length": "999"}, "from 1 to the body's"),
    ],
)
def test_bad_headers(probe, headers, cause):
    [reply] = probe.batch(b'{"inputs": []}', headers=headers)
    assert cause in json.loads(reply)["error"]
    assert json.loads(reply)["code"] == "InvalidInput"


@pytest.mark.parametrize(
    ("of_request", "of_input", "name"),
    [
        ({"parameters": {"n": 3}}, {}, "n"),
        ({"n": 3}, {}, "n"),
        ({}, {"parameters": {"scale": 2}}, "x.scale"),
        ({"outputs": [{"name": "tensor", "parameters": {"top": 1}}]}, {}, "tensor.top"),
    ],
)
def test_custom_parameters_are_refused(serving, of_request, of_input, name):
    x = {"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}
    body = json.dumps({"inputs": [x | of_input]} | of_request).encode()
    [reply] = serving(lambda x, n=1: x * n).batch(body, headers={"Content-Type": "text/plain"})
    assert f'custom parameters ("{name}") are not supported' in json.loads(reply)["error"]


def test_outputs_that_would_share_a_name_are_refused(serving):
    worker = serving(lambda x: {"a.0": x, "a": [-x]})
    assert 'two parts would be named "a.0"' in infer(worker, x=torch.ones(1))["error"]


def test_class_count_ranks_each_row_of_a_model_without_examples(serving):
    worker = serving(lambda x: x)
    rows = torch.tensor([[0.0, 2.0, 1.0], [3.0, 0.0, 1.0]])
    answer = infer(worker, RequestedOutput("tensor", True, 1), x=rows)
    assert answer == {"tensor": [[b"2.000000:1"], [b"3.000000:0"]]}


def test_class_count_ranks_each_output_by_its_own_shape(serving):
    worker = serving(lambda x: {"rows": x, "mean": x.mean(0)})
    rows = torch.tensor([[0.0, 2.0, 1.0], [3.0, 0.0, 1.0]])
    answer = infer(worker, *(RequestedOutput(name, True, 1) for name in ("rows", "mean")), x=rows)
    assert answer == {"rows": [[b"2.000000:1"], [b"3.000000:0"]], "mean": [b"1.500000:0"]}


def test_lists_are_described_and_can_be_asked_for(serving):
    def model(words):
        return {"lengths": [len(w) for w in words], "found": [{"box": torch.ones(4)}]}

    worker = serving(model, ["a", "bc"])
    [reply] = worker.batch(b"", headers={"url_path": "v2/models/model"})
    described = json.loads(reply)
    assert described["inputs"] == [{"name": "words", "datatype": "BYTES", "shape": [-1]}]
    assert described["outputs"][0] == {"name": "lengths", "datatype": "INT64", "shape": [-1]}
    assert list(infer(worker, RequestedOutput("found"), words=[b"x"])) == ["found.0.box"]


def test_metadata_runs_neither_the_examples_hook_nor_the_model(serving):
    body = """
        asked = 0
        def examples(self):
            self.asked += 1
            yield torch.ones(1, 2)
    """
    worker = serving(torch.relu, body=body)
    [reply] = worker.batch(b"", headers={"url_path": "v2/models/model"})
    assert json.loads(reply)["outputs"][0]["datatype"] == "FP32"
    assert (worker.handler.asked, worker.passes) == (1, [])
