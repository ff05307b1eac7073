"""Plain JSON, texts and instances against models with all kinds of signature."""

import json

import pytest
import torch

from tensorferry import decode, encode
from tensorferry.interop.plain.bodies import read_form
from tensorferry.interop.plain.replies import preferred_type
from tensorferry.worker.bodies.foreign import ForeignReader
from tensorferry.worker.bodies.plain import PlainRoutes
from tensorferry.worker.context import describe_batch
from tests.values import assert_same

JSON, BINARY = "application/json", "application/octet-stream"
NAN, INF = float("nan"), float("inf")


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def post(worker, body, content_type=JSON):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    [reply] = worker.batch(body, headers={"Content-Type": content_type})
    return json.loads(reply, parse_constant=refuse)


@pytest.fixture
def taking(subclass):
    """Loads a handler that echoes its one input, of the given spec."""
    return lambda spec: subclass(f"inputs = {{'x': {spec}}}\ndef forward(self, x): return x")


@pytest.fixture
def enveloped(monkeypatch):
    return lambda name: monkeypatch.setattr(ForeignReader, "envelope", name)


def as_it_arrives(worker, document):
    headers = {"Content-Type": JSON, "Accept": BINARY}
    return decode(*worker.batch(json.dumps(document).encode(), headers=headers))


@pytest.mark.parametrize(
    ("spec", "sent", "value"),
    [
        ("torch.float16", [[1, 0.5]], torch.tensor([[1, 0.5]], dtype=torch.float16)),
        ("torch.bfloat16", 2, torch.tensor(2, dtype=torch.bfloat16)),
        ("torch.float8_e4m3fn", [448], torch.tensor([448.0]).to(torch.float8_e4m3fn)),
        ("torch.float64", ["NaN", "-Infinity", 0.1], torch.tensor([NAN, -INF, 0.1], dtype=float)),
        ("torch.int64", [str(-(2**53)), 2**53 - 1], torch.tensor([-(2**53), 2**53 - 1])),
        ("torch.uint64", [str(2**64 - 1)], torch.tensor([2**64 - 1], dtype=torch.uint64)),
        ("torch.bool", [True], torch.tensor([True])),
        ("torch.uint8", [[], []], torch.zeros(2, 0, dtype=torch.uint8)),
        ("float", 1, 1.0),
        ("float", "Infinity", INF),
        ("int", str(10**30), 10**30),
        ("str", "NaN", "NaN"),
        ("bytes", {"b64": "/wA="}, b"\xff\x00"),
        ("list", [[1, 2], [3, 4]], [[1, 2], [3, 4]]),
        ("dict", {"b64": "a"}, {"b64": "a"}),
        ("", [1, 2], torch.tensor([1, 2])),
        ("", [1, "NaN"], torch.tensor([1, NAN])),
        ("", ["NaN", None, {"a": "1"}], ["NaN", None, {"a": "1"}]),
    ],
)
def test_values_are_cast_by_the_signature_and_come_back_in_the_same_form(taking, spec, sent, value):
    worker = taking(f"Spec({spec})")
    assert_same(as_it_arrives(worker, {"x": sent}), value)
    assert post(worker, {"x": sent}) == sent
    assert post(worker, sent) == sent


@pytest.mark.parametrize(
    ("spec", "sent", "cause"),
    [
        ("torch.uint8", [1, 256], '"x"[1]: expected a whole number from 0 to 255 as uint8'),
        ("torch.int64", [1.5], "a whole number"),
        ("torch.int64", [2.0**53], "may have been rounded"),
        ("torch.int64", ["NaN"], "a whole number"),
        ("torch.float16", [70000], "to 65504"),
        ("torch.float8_e4m3fn", [500], "to 448"),
        ("torch.float8_e4m3fn", ["Infinity"], "to 448"),
        ("torch.float32", [10**400], "to 3.40282e+38"),
        ("torch.float32", ["0.5"], 'got "0.5"'),
        ("torch.float32", [[1], [1, 2]], "ragged"),
        ("torch.float32, ('batch', 2)", [1, 2], "put one more [ ] around it"),
        ("torch.bool", [2], "from 0 to 1"),
        ("torch.complex64", [1], "no complex numbers"),
        ("float", 2**53 + 1, "would become 9007199254740992"),
        ("", [1700000001, 0.5], "would become 1700000000 as float32"),
        ("int", 1.5, "expected int, got float"),
        ("bytes", "abcd", '{"b64": "..."}'),
        ("bytes", {"b64": "a*b="}, "in base64"),
        ("", [2**64], "a whole number"),
        ("", json.loads("[" * 70 + "]" * 70), "nested past"),
        ("list", ["a"] * 2**18, "at most 262,144"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_what_would_change_is_refused(taking, spec, sent, cause):
    reply = post(taking(f"Spec({spec})"), {"x": sent})
    assert cause in reply["error"]
    assert reply["code"] in ("InvalidInput", "TooLarge")


def test_examples_say_what_lists_and_tuples_hold(serving):
    example = {
        "images": [torch.zeros(2, dtype=torch.uint8)],
        "ids": [1],
        "state": (torch.zeros(1), {"scale": 0.5}),
    }
    worker = serving(lambda **inputs: inputs, example)
    sent = {"images": [[1], [2, 3]], "ids": [4.0, 5], "state": [[6], {"scale": 7}]}
    images = [torch.tensor(row, dtype=torch.uint8) for row in sent["images"]]
    expected = {"images": images, "ids": [4, 5], "state": (torch.tensor([6.0]), {"scale": 7.0})}
    assert_same(as_it_arrives(worker, sent), expected)


def test_an_input_named_inputs_beside_tritons_envelope(serving):
    worker = serving(lambda inputs: inputs + 1, torch.zeros(1, 2))
    assert post(worker, {"inputs": [[1, 2]]}) == [[2, 3]]
    tensor = {"name": "inputs", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]}
    assert post(worker, {"inputs": [tensor]})["outputs"][0]["data"] == [2, 3]
    people = serving(lambda inputs: [row["name"] for row in inputs], [{"name": "a"}])
    assert post(people, {"inputs": [{"name": "b"}]}) == ["b"]
    assert post(people, {"inputs": []}) == []


def test_texts_and_files_that_look_like_json(taking, serving):
    text, file = taking("Spec(str)"), taking("Spec(bytes)")
    assert post(text, "[INST] café".encode(), "text/plain") == "[INST] café"
    assert post(text, b'{"x": "a"}', "text/plain;charset=UTF-8") == "a"
    assert 'surplus "y"' in post(text, b'{"y": "a"}', "text/plain")["error"]
    assert post(file, b'{"y": 1}', BINARY) == {"b64": "eyJ5IjogMX0="}
    assert post(file, b'{"x": {"b64": "AA=="}}', "text/plain") == {"b64": "AA=="}
    assert "cut short" in post(file, encode(b"abc")[:-1], BINARY)["error"]
    assert post(serving(lambda texts: texts, ["a"]), b"one text", "text/plain") == ["one text"]


def test_a_model_of_tensors_says_what_it_takes(taking):
    worker = taking("Spec(torch.float32)")
    assert "Images are not decoded" in post(worker, b"\xff\xd8\xff\xe0", "image/jpeg")["error"]
    assert 'JSON such as {"x": ...}' in post(worker, b"hello", "text/plain")["error"]


@pytest.mark.parametrize(
    ("output", "code"),
    [
        ("torch.zeros(2**21 + 1, dtype=torch.uint8)", "TooLarge"),
        ("torch.zeros(2**40, 0)", "TooLarge"),
        ("torch.zeros(2**17, *[1] * 17, dtype=torch.uint8)", "TooLarge"),
        ("torch.full((500_000,), 0.1)", "TooLarge"),  # 2 MB, and 10 MB as JSON
        ("torch.zeros(1, dtype=torch.complex64)", "InvalidInput"),
        ("{1: 0, '1': 0}", "InvalidInput"),
    ],
)
def test_a_reply_that_json_cannot_carry_can_be_had_in_binary(subclass, output, code):
    worker = subclass(f"def forward(self): return {output}")
    reply = post(worker, {})
    assert (reply["code"], f"-H 'Accept: {BINARY}'" in reply["error"]) == (code, True)
    assert_same(as_it_arrives(worker, {}), eval(output))


@pytest.mark.parametrize(
    ("accept", "choice"),
    [
        ("", None),
        ("application/json, text/plain, */*", None),
        ("text/html, *; q=.2, */*; q=.2", None),
        ("Application/JSON; charset=utf-8", True),
        (f"{JSON};q=0.5, {BINARY}", False),
        (f"{BINARY};q=0, */*", True),
        (f"application/*;q=0.1, {JSON};q=x", True),
    ],
)
def test_accept(accept, choice):
    for default in (True, False):
        is_json = preferred_type(accept, JSON if default else BINARY) == JSON
        assert is_json is (default if choice is None else choice)


def test_instances_lose_only_the_axis_that_they_gained(serving, enveloped):
    def model(x, k):
        return {"sums": x.sum(1) * k, "found": x[x > 0]}

    enveloped("json")
    worker = serving(model, {"x": torch.ones(1, 2), "k": 1}, {"x": torch.eye(2) * 0, "k": 1})
    instances = [{"x": [1, 0], "k": 2}, {"x": [1, 2], "k": 1}, {"x": [[1, 0]], "k": 1}]
    assert post(worker, {"instances": instances, "parameters": {}})["predictions"] == [
        {"sums": 2, "found": [1]},
        {"sums": 3, "found": [1, 2]},
        {"sums": [1], "found": [1]},
    ]


def test_instances_of_texts_and_of_files(serving, enveloped):
    enveloped("kserve")
    embed = serving(lambda texts: torch.tensor([[len(t), 0] for t in texts]), ["a", "b"])
    assert post(embed, {"instances": ["a", {"data": "bc"}]}) == {"predictions": [[1, 0], [2, 0]]}
    sizes = serving(lambda image: len(image), b"a")
    forms = [{"b64": "AA=="}, {"data": {"b64": "AAA="}}, {"data": "AAAA"}, {"image": {"b64": ""}}]
    assert post(sizes, {"instances": forms}) == {"predictions": [1, 2, 3, 0]}
    enveloped("kservev2")
    image = {"name": "a1", "datatype": "BYTES", "shape": [1], "data": ["AAAA"]}
    [output] = post(serving(lambda image: len(image), b"a"), {"inputs": [image]})["outputs"]
    assert (output["name"], output["data"]) == ("a1", [3])
    hollow = {"name": "a1", "datatype": "FP32", "shape": [2**20, 0], "data": []}
    assert post(serving(lambda x: 1), {"inputs": [hollow]})["code"] == "TooLarge"


@pytest.mark.parametrize(
    ("instances", "cause"),
    [
        ([], "one or more instances"),
        ({"x": 1}, "one or more instances"),
        ([1] * 1001, "at most 1,000 instances"),
        ([1, "a"], 'instance 1: input "x": expected int'),
        ([1, 4_000_000], "instance 1: the reply takes"),
    ],
    ids=["none", "no list", "many", "misfit", "large"],
)
def test_bad_instances(subclass, enveloped, instances, cause):
    enveloped("json")
    worker = subclass("inputs = {'x': Spec(int)}\ndef forward(self, x): return bytes(x)")
    assert cause in post(worker, {"instances": instances})["error"]


def test_what_stands_beside_the_instances_is_refused(serving, enveloped):
    enveloped("json")
    worker = serving(lambda x, n=1: x * n, torch.ones(1, 1))
    assert '"parameters" too' in post(worker, {"instances": [[1]], "parameters": {"n": 3}})["error"]
    default = {"instances": [[1]], "signature_name": "serving_default", "parameters": None}
    assert post(worker, default) == {"predictions": [[1]]}
    assert post(worker, default | {"signature_name": "", "parameters": []})["predictions"] == [[1]]
    assert '"n" too' in post(worker, {"instances": [[1]], "n": "serving_default"})["error"]


@pytest.mark.parametrize(
    ("content_type", "decoded", "answer"),
    [(JSON, {"x": "a"}, "a"), (JSON, '{"x": "a"}', '{"x": "a"}'), ("text/plain", "é", "é")],
)
def test_bodies_that_torchserve_has_decoded(taking, content_type, decoded, answer):
    """As it does for a handler with its own preprocess."""
    handler = taking("Spec(str)").handler
    describe_batch(handler.context, ["1"])
    headers = {"body": {"content-type": content_type}, "Content-Type": content_type}
    handler.context.get_all_request_header(0).update(headers)
    assert json.loads(*handler.handle([{"body": decoded}], handler.context)) == answer


def test_a_predictions_type_does_not_depend_on_its_length(serving, enveloped):
    enveloped("json")
    rows, names = torch.eye(2), ["cat", "dog"]
    instances = {"instances": [[1, 0], [1, 1], [0, 0]]}
    tags = serving(lambda x: [n for n, on in zip(names, x[0]) if on], rows[:1], batch=1)
    assert post(tags, instances) == {"predictions": [["cat"], ["cat", "dog"], []]}
    best = serving(lambda x: {"label": [names[i] for i in x.argmax(1)]}, rows, batch=1)
    assert post(best, instances) == {"predictions": [{"label": "cat"}] * 3}


def test_no_instance_runs_once_one_is_refused(serving, enveloped):
    enveloped("json")
    worker = serving(torch.relu, torch.ones(1, 2), body="def prepare(self, x): return x.view(1, 2)")
    assert "instance 1" in post(worker, {"instances": [[1, 2], {"typo": [1, 2]}, [1, 2]]})["error"]
    assert worker.passes == []
    assert "instance 1" in post(worker, {"instances": [[1, 2], [1, 2, 3], [1, 2]]})["error"]


def test_annotations_and_defaults_tell_texts_and_lists(subclass):
    worker = subclass("""
        def forward(self, x, caption="", note: "str" = None, ids: list[int] = None):
            return repr((caption, note, ids))
        def examples(self):
            yield {"x": 1}
    """)
    form = {"x": [b"1"], "caption": [b"1.10"], "note": [b"null"], "ids": [b"[1, 2]"]}
    inputs = PlainRoutes(worker.runner, None, None)._inputs
    assert read_form(form, inputs) == {"x": 1, "caption": "1.10", "note": "null", "ids": [1, 2]}
    assert post(worker, {"x": 1, "ids": [1, 2]}) == "('', None, [1, 2])"


def test_a_text_for_a_list_of_texts_may_start_with_a_bracket(serving):
    worker = serving(lambda texts: texts, ["a"], batch=1)
    for text in ("[CLS] hello", "{name} hello"):
        assert post(worker, text.encode(), "text/plain") == [text]
    assert post(worker, b'["a", "b"]', "text/plain") == ["a", "b"]
