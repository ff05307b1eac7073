"""The real curl and the real fetch, as docs/http.md shows them."""

import gzip
import hashlib
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from tensorferry import decode, encode
from tests.paths import ROOT
from tests.served.helpers import counters, curl, eventually, http
from tests.values import assert_same

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")

JSON, BINARY = "application/json", "application/octet-stream"
AS_JSON, AS_BINARY = (("-H", f"Content-Type: {kind}") for kind in (JSON, BINARY))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.effect_noise((64, 64), 50).save("photo.jpg")
    (tmp_path / "notes.json").write_text('{ "a":  1.0 }')
    return {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in tmp_path.iterdir()}


def answer(server, model, *arguments, status=200):
    got, content_type, body = curl(server, model, *arguments)
    assert (got, content_type) == (status, JSON), body
    return json.loads(body)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--data-binary", "@photo.jpg", *AS_BINARY],
        ["--data-binary", "@photo.jpg", "-H", "Content-Type: image/jpeg"],
        ["-T", "photo.jpg"],
        ["-F", "image=@photo.jpg"],
        ["-F", "data=@photo.jpg"],
        ["-F", "upload=@photo.jpg"],
    ],
    ids=" ".join,
)
def test_a_photo_arrives_whole(server, files, arguments):
    assert answer(server, "photo", *arguments)["digests"] == [files["photo.jpg"]]


def test_a_form_with_a_number_a_repeated_field_and_a_file_that_is_json(server, files):
    fields = ["image=@photo.jpg", "top=3", f"others=@notes.json;type={JSON}", "others=@photo.jpg"]
    got = answer(server, "photo", *(word for field in fields for word in ("-F", field)))
    digests = [files[name] for name in ("photo.jpg", "notes.json", "photo.jpg")]
    assert got == {"digests": digests, "top": 3}
    twice = answer(server, "photo", "-F", "image=a", "-F", "image=b", status=400)
    assert "expected bytes, got list" in twice["error"]


@pytest.mark.engines("native", "ray")
def test_a_body_with_curls_default_type_arrives_whole(server, files, tmp_path):
    photo = answer(server, "photo", "--data-binary", "@photo.jpg")
    assert photo["digests"] == [files["photo.jpg"]]
    assert answer(server, "probe", "-d", '{"action": "echo", "argument": "a=b+c"}') == "a=b+c"
    # This message starts with its header's length, which reads as the start of a form.
    header = b'{"action": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}}'.ljust(0x3D58)
    (tmp_path / "message").write_bytes(b"X=\0\0\0\0\0\0" + header)
    error = answer(server, "probe", "--data-binary", "@message", status=400)["error"]
    assert 'input "action": expected str' in error


@pytest.mark.engines("native", "ray")
def test_a_gzipped_file_never_reaches_the_model_compressed(server, files, tmp_path):
    (tmp_path / "photo.gz").write_bytes(gzip.compress((tmp_path / "photo.jpg").read_bytes()))
    body = ["--data-binary", "@photo.gz", "-H", "Content-Encoding: gzip"]
    error = answer(server, "photo", *body, status=400)["error"]
    assert AS_BINARY[1] in error
    assert answer(server, "photo", *body, *AS_BINARY)["digests"] == [files["photo.jpg"]]


@pytest.mark.engines("torchserve")
@pytest.mark.parametrize("argument", ["a", "a=b+c"])
def test_curls_default_type_is_answered_with_the_flag_that_works(server, argument):
    body = ["-d", json.dumps({"action": "echo", "argument": argument})]
    error = answer(server, "probe", *body, status=400)["error"]
    flag = re.search(r"for JSON, add -H '(.*?)'", error)[1]
    assert answer(server, "probe", *body, "-H", flag) == argument


@pytest.mark.engines("torchserve")
def test_torchserve_refuses_a_photo_with_curls_default_type_as_the_docs_say(server):
    with open("photo.jpg", "r+b") as photo:  # noqa: PTH123
        photo.write(b"\xff\xd8a=\r\x00")  # as nearly every photo has somewhere
    error = answer(server, "photo", "--data-binary", "@photo.jpg", status=500)
    assert error["type"] in (ROOT / "docs" / "torchserve.md").read_text()


def test_forms_that_worked_in_release_0_1_still_do(server, tmp_path):
    (tmp_path / "message").write_bytes(encode(("echo", 7)))
    assert decode(curl(server, "probe", "-F", "data=@message")[2]) == 7
    assert answer(server, "probe", "-d", "action=echo", "-d", "argument=[1,2]") == [1, 2]


def test_the_url_or_the_form_can_name_the_model_and_that_is_no_input(server, token):
    url = f"{server.http_address}/invocations?model_name=probe"
    form = "application/x-www-form-urlencoded"
    assert http(url, token, b"action=echo&argument=hi", form)[2] == b'"hi"'
    fields = "-F", "action=echo", "-F", "argument=hi"
    assert answer(server, "../invocations", *fields, "-F", "model_name=probe") == "hi"
    error = answer(server, "../invocations", *fields, status=400)
    assert error["message"].startswith("Parameter model_name is required.")


@pytest.mark.parametrize(("field", "name"), [("top=3", "top"), ("data=@message", "data")])
def test_a_field_beside_a_message_is_refused(server, tmp_path, field, name):
    (tmp_path / "message").write_bytes(encode(("echo", 7)))
    error = answer(server, "probe", "-F", "data=@message", "-F", field, status=400)["error"]
    assert f'got "{name}" beside it' in error


@pytest.mark.parametrize(
    "path",
    [
        "invocations?model_name=probe&",
        # TorchServe's frontend drops this query.
        pytest.param("predictions/probe?", marks=pytest.mark.engines("native", "ray")),
    ],
)
def test_a_query_that_reaches_the_worker_is_refused(server, token, path):
    body = b'{"action": "echo", "argument": 1}'
    status, _, reply = http(f"{server.http_address}/{path}n=3", token, body, JSON)
    assert (status, 'got "n" beside it' in json.loads(reply)["error"]) == (400, True)
    assert http(f"{server.http_address}/{path}", token, body, JSON)[2] == b"1"


def test_accept_chooses_the_reply(server, tmp_path):
    request = [*AS_JSON, "-d", '{"action": "echo", "argument": [[0.5, 2]]}']
    status, content_type, body = curl(server, "probe", *request, "-H", f"Accept: {BINARY}")
    assert (status, content_type) == (200, BINARY)
    assert_same(decode(body), torch.tensor([[0.5, 2]]))
    (tmp_path / "message").write_bytes(encode(("echo", torch.arange(2))))
    assert answer(server, "probe", "-T", "message", "-H", f"Accept: {JSON}") == [0, 1]
    assert curl(server, "probe", "-T", "message", "-H", f"Accept: {JSON}, */*")[1] == BINARY


def test_bad_json_fails_alone_and_the_rest_share_a_pass(server, client):
    x = torch.rand(1, 3)
    before = counters(server, "joined")["batched_requests", "2"]
    bodies = [json.dumps(x.tolist()), "[[1, 2", "[[1, null, 3]]"]
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(curl, server, "joined", *AS_JSON, "-d", body) for body in bodies]
        expected = client.predict("joined", fields={"data": encode(x)})
    assert [call.result()[0] for call in calls] == [200, 400, 400]
    replies = [call.result()[2] for call in calls]
    torch.testing.assert_close(torch.tensor(json.loads(replies[0])), expected)
    assert b"valid JSON" in replies[1]
    assert b"[0][1]: expected a number, got null" in replies[2]
    assert eventually(lambda: counters(server, "joined")["batched_requests", "2"] == before + 2)


@pytest.mark.parametrize(
    ("argument", "status", "cause"),
    [
        ("1e999", 400, "fits float64"),
        ('1, "argument": 2', 400, "more than once"),
        ("[" + "0," * 2**21 + "0]", 413, "at most 2,097,152 values"),
    ],
    ids=["overflow", "duplicate", "many"],
)
def test_the_server_does_not_parse_the_json_first(server, token, argument, status, cause):
    body = f'{{"action": "echo", "argument": {argument}}}'.encode()
    got, _, reply = http(f"{server.http_address}/predictions/probe", token, body, JSON)
    assert (got, cause in json.loads(reply)["error"]) == (status, True), reply


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_the_docs_javascript(server, token, files):
    [code] = re.findall(r"(?ms)^```js\n(.*?)^```", (ROOT / "docs/http.md").read_text())
    code = code.replace("http://localhost:8080", server.http_address)
    code += """
    const photo = new Blob([(await import("node:fs")).readFileSync("photo.jpg")]);
    const form = new FormData();
    form.append("image", photo, "photo.jpg");
    const odd = { action: "echo", argument: [NaN, -Infinity, 0.5] };
    const bad = JSON.stringify({ action: "index", argument: 9 });
    const [nan, ...rest] = await predict("probe", toJson(odd));
    const { top } = await predict("photo", toJson({ image: { b64: "" }, top: 2n ** 63n + 1n }));
    console.log(JSON.stringify([
      (await predict("photo", photo)).digests,
      (await predict("photo", form)).digests,
      [Number.isNaN(Number(nan)), ...rest],
      String(BigInt(top) % 10n),
      await predict("probe", bad).catch((error) => error.message.slice(0, 10)),
    ]));
    """
    run = subprocess.run(
        ["node", "--input-type=module", "--eval", code],
        env={**os.environ, "KEY": token},
        capture_output=True,
    )
    assert run.returncode == 0, run.stderr
    photo = [files["photo.jpg"]]
    assert json.loads(run.stdout) == [photo, photo, [True, "-Infinity", 0.5], "9", "IndexError"]
