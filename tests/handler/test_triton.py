"""Triton's flat tensors against models that take more than tensors."""

import json

import pytest
import torch

from tensorferry.formats.triton import Request, read_response, write_request


def infer(worker, **inputs):
    body, size = write_request(Request(inputs, binary_data_output=True))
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
