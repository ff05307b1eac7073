"""A handler that was written for HTTP, and reads row["body"]["x"]."""

import json

import pytest
import torch

import tensorferry
from tests.moving.helpers import command, score

CLASS = """
class Doubler:
    def initialize(self, context): pass
    def handle(self, data, context):
        import tensorferry
        return [tensorferry.encode((sorted(row), 2 * row["body"]["x"])) for row in data]
"""


@pytest.mark.parametrize("direct", [True, False])
def test_a_dict_reaches_it_parsed(server, direct):
    with server.client(direct=direct) as client:
        assert score(client, "a", 21)["y"] == 42
        assert score(client, "a", ["é"])["y"] == ["é", "é"]
        with pytest.raises(tensorferry.InferenceError):  # text stays bytes
            client.predict("a", fields={"body": '{"x": 21}'}, raw=True)
        with pytest.raises(
            tensorferry.EncodeError, match=r'field "body" is sent as JSON: .*Tensor'
        ):
            score(client, "a", torch.ones(1))
        with pytest.raises(tensorferry.Error, match="tensorferry-json to be a JSON list"):
            client.predict("a", fields={"tensorferry-json": "7"}, raw=True)


def test_a_json_file_reaches_it_parsed(server, tmp_path):
    (tmp_path / "x.json").write_text('{"x": 21}')
    said = command("predict", "a", tmp_path / "x.json", "--raw", "--address", server.address)
    assert json.loads(said)["y"] == 42


def test_it_is_parsed_in_process_too(tmp_path):
    (tmp_path / "doubler.py").write_text(CLASS)
    with tensorferry.load(tmp_path / "doubler.py") as model:
        assert model.predict(fields={"body": {"x": 21}}) == (["body"], 42)
