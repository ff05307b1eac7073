"""/openapi.json and /docs, against a validator and the models' real answers."""

import base64
import hashlib
import json
import re
from pathlib import Path

import jsonschema
import openapi_spec_validator
import pytest
import torch

from tensorferry import Spec, encode
from tensorferry.interop.openapi.document import Entry, document
from tensorferry.interop.openapi.examples import read_example
from tensorferry.interop.openapi.operations import operation
from tensorferry.wire.signature import Signature, signature_to_plain
from tests.native.helpers import described, front_of, manage
from tests.served.helpers import counters, eventually, http, key_of

JSON = "application/json"


def fetched(server):
    status, _, body = http(f"{server.http_address}/openapi.json", key_of(server))
    assert status == 200, body
    return json.loads(body)


@pytest.fixture(scope="module")
def api(server):
    assert eventually(lambda: "Ask again" not in json.dumps(fetched(server)))
    return fetched(server)


def request_of(api, path):
    return api["paths"][f"/predictions/{path}"]["post"]["requestBody"]["content"]


def reply_of(api, path):
    return api["paths"][f"/predictions/{path}"]["post"]["responses"]["200"]["content"]


def fits(api, schema, value):
    whole = {**schema, "components": api["components"]}
    return jsonschema.Draft202012Validator(whole).is_valid(value)


def posted(server, path, value, key=None):
    url = f"{server.http_address}/predictions/{path}"
    status, _, body = http(url, key or key_of(server), json.dumps(value).encode(), JSON)
    return status, json.loads(body)


def test_it_is_valid_and_has_every_version(api, server):
    openapi_spec_validator.validate(api)
    texts = [path for path in api["paths"] if "texts" in path]
    assert texts == ["/predictions/texts", "/predictions/texts/2.0", "/predictions/texts/1.0"]
    assert "2.0" in api["paths"]["/predictions/texts"]["post"]["summary"]
    assert api["security"] == [{"key": []}]
    assert "libtorch" not in Path(f"/proc/{front_of(server).pid}/maps").read_text()


def test_a_request_that_fits_the_schema_gets_an_answer_that_does(api, server):
    request = request_of(api, "price")[JSON]
    sent = {"input": [[1.5, 0.1], [3, 4]]}  # as the archive's example, which is not shown
    assert "1.5" not in json.dumps(request)
    assert request["schema"]["properties"]["input"]["x-columns"] == ["rooms", "<b>area</b>"]
    assert fits(api, request["schema"], sent)
    status, answer = posted(server, "price", sent)
    assert (status, answer) == (200, [[11.5], [403]])
    assert fits(api, reply_of(api, "price")[JSON]["schema"], answer)
    assert not fits(api, reply_of(api, "price")[JSON]["schema"], [11.5])
    assert "text/csv" in request_of(api, "price")


@pytest.mark.parametrize("value", [{}, {"input": [["a", 1]]}, {"input": [[1, 2]], "other": 1}])
def test_the_schema_refuses_what_the_server_does(api, server, value):
    assert not fits(api, request_of(api, "price")[JSON]["schema"], value)
    status, error = posted(server, "price", value)
    assert status == 400
    assert fits(api, api["components"]["schemas"]["Error"], error)


def test_an_archive_with_no_signature_is_probed(api, server):
    schema = request_of(api, "texts/1.0")[JSON]["schema"]
    assert (list(schema["properties"]), schema["required"]) == (["texts", "top"], ["texts"])
    value = {"texts": ["a"], "top": None}
    assert fits(api, schema, value)
    assert fits(api, reply_of(api, "texts")[JSON]["schema"], posted(server, "texts", value)[1])


def test_another_kind_of_handler_gets_a_generic_entry_and_no_call(api, server):
    assert "formats of its own" in api["paths"]["/predictions/lengths"]["post"]["description"]
    assert not any(counters(server, "lengths").values())


def test_describing_loads_no_model(server):
    archives = {"price": "price.mar", "texts": "texts-1.0.mar"}
    try:
        for name, path in archives.items():
            query = f"url={path}&model_name=cold-{name}&initial_workers=0"
            manage(server, f"models?{query}", "POST")
        api = fetched(server)
        assert request_of(api, "cold-price") == request_of(api, "price")
        assert "Ask again" in api["paths"]["/predictions/cold-texts"]["post"]["description"]
        assert [described(server, f"cold-{name}")["workers"] for name in archives] == [[], []]
    finally:
        for name in archives:
            server.remove(f"cold-{name}")
    assert "cold" not in json.dumps(fetched(server))


def test_the_page_needs_no_key_and_the_models_do(api, server):
    status, error = posted(server, "price", {}, "wrong")
    assert fits(api, api["components"]["schemas"]["Error"], error)
    assert http(f"{server.http_address}/openapi.json", "wrong")[0] == status == 400
    status, headers, body = http(f"{server.http_address}/docs", "")
    page = body.decode()
    assert (status, headers.get_content_type()) == (200, "text/html")
    assert not re.search(r"price|https?://|innerHTML", page)
    policy = headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy
    script = page.partition("<script>")[2].partition("</script>")[0]
    assert base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() in policy


def described_alone(tmp_path, inputs, example, name="m"):
    (tmp_path / "example").write_bytes(encode(example))
    signature = signature_to_plain(Signature(inputs, {"0": Spec(int), "1": Spec(str)}))
    entry = Entry(name, "1", True, operation(signature, read_example(tmp_path / "example")))
    api = json.loads(document([entry], "0", needs_key=False))
    openapi_spec_validator.validate(api)
    return api


def test_every_kind_of_input(tmp_path):
    inputs = {
        "ids": Spec(torch.int64, ("batch", None), values=(0, None)),
        "x": Spec(torch.float16, ()),
        "file": Spec(bytes),
        "options": Spec(dict, parts={"pair": Spec(tuple, parts={"0": Spec(bool)})}),
        "texts": Spec(list),
        "mode": Spec(str, frozen=("fast",), optional=True),
    }
    example = (
        torch.tensor([[2**60]]),
        torch.tensor(torch.nan).half(),
        b"a",
        {"pair": (True,)},
        ["private"],
    )
    api = described_alone(tmp_path, inputs, example, "a {b}/")
    request = request_of(api, "a%20%7Bb%7D%2F")[JSON]
    sent = dict(zip(inputs, [[[str(2**60)]], "NaN", {"b64": "YQ=="}, {"pair": [True]}, ["t"]]))
    assert "private" not in json.dumps(api)
    assert fits(api, request["schema"], sent)
    for change in [{"ids": [[-1]]}, {"texts": [1]}, {"mode": "slow"}, {"options": {"pair": []}}]:
        assert not fits(api, request["schema"], sent | change)
    assert fits(api, reply_of(api, "a%20%7Bb%7D%2F")[JSON]["schema"], [1, "a"])
    assert "security" not in api


@pytest.mark.parametrize("image", [torch.ones(1, 300, 200), torch.ones(1, 3, 2).bfloat16()])
def test_of_an_example_only_the_shape_is_shown(tmp_path, image):
    api = described_alone(tmp_path, {"image": Spec(image.dtype, (1, None, None))}, image)
    request = request_of(api, "m")[JSON]
    assert "example" not in request
    assert request["schema"]["properties"]["image"]["x-example-shape"] == list(image.shape)


def test_an_example_that_is_the_whole_of_one_input_gets_its_name(tmp_path):
    inputs = {"batch": Spec(dict, parts={"a": Spec(torch.int64, (None,)), "b": Spec(int)})}
    api = described_alone(tmp_path, inputs, {"a": torch.arange(3), "b": 2})
    batch = request_of(api, "m")[JSON]["schema"]["properties"]["batch"]
    assert batch["properties"]["a"]["x-example-shape"] == [3]
