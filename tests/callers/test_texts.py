"""A text file, for a model that takes a list of texts or declares nothing."""

import json
from pathlib import Path

import pytest

from tensorferry import Error, Spec
from tensorferry.files import without_torch
from tests.served.helpers import http, key_of

TEXTS = [
    "Un café, s'il vous plaît.\nMerci",
    "[CLS] a text",
    "[1] A footnote",
    "{name} is here",
    "1984",
    "In short, 3, 4, 5",
    "BMW makes cars",
]


def answer(predict, model, word):
    predict(model, word, "--output", "out.json")
    return json.loads(Path("out.json").read_text())


@pytest.mark.parametrize("text", TEXTS)
def test_a_list_of_texts_gets_what_curl_gives_it(predict, server, text):
    url = f"{server.http_address}/predictions/texts"
    by_curl = json.loads(http(url, key_of(server), text.encode(), "text/plain")[2])
    Path("note").write_text(text + "\n", "utf-8")
    assert answer(predict, "texts", "note") == by_curl == {"texts": [text], "count": 1}
    assert without_torch.read_requests(Path("note"), {"texts": Spec(list)}).values == [[text]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_from_windows(predict, encoding):
    Path("note.txt").write_bytes("é\r\nb\r\n".encode(encoding))
    assert answer(predict, "texts", "texts=note.txt")["texts"] == ["é\nb"]


@pytest.mark.parametrize("text", ['["a", "b"]', '{"texts": ["a", "b"]}'])
def test_json_is_still_parsed(predict, text):
    Path("x.txt").write_text(text)
    assert answer(predict, "texts", "x.txt")["texts"] == ["a", "b"]


@pytest.mark.parametrize("data", [b'["a", "b"', b'{"texts": ["a"', b"", b"\0\1\2", b"caf\xe9"])
def test_what_is_no_text_is_refused(predict, data):
    Path("x.txt").write_bytes(data)
    assert "x.txt: " in predict("texts", "x.txt", status=1).stderr
    with pytest.raises(Error):
        without_torch.read_requests(Path("x.txt"), {"texts": Spec(list)})


def test_an_input_of_no_type_gets_numbers_or_else_the_text(predict):
    for text, expected in [("A ferry.", "A ferry."), ("1 2\n3 4", [[1, 2], [3, 4]])]:
        Path("x.txt").write_text(text)
        assert answer(predict, "untyped", "x.txt") == expected
    Path("x.csv").write_text("1,2\n3,oops")
    assert "line 2" in predict("untyped", "x.csv", status=1).stderr
