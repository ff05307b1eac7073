"""The predict program against a real server."""

import json
import shutil
import socket
import subprocess

import pytest
import safetensors.torch
import torch

from benchmarks.archiver import archive
from tensorferry import decode, encode, serve
from tests.paths import PROBE, TENSOR_HANDLER
from tests.served.helpers import http
from tests.strangers import port_of, stranger
from tests.values import ALL_DTYPES, assert_same, noise

MAX_REQUEST_BYTES = 2**24


@pytest.fixture(scope="module")
def server(programs, tmp_path_factory, pose_file, engine):
    """Asks for `programs` so that no server starts where they cannot be built."""
    store = tmp_path_factory.mktemp("store")
    archive(store, "probe", PROBE)
    archive(store, "pose", TENSOR_HANDLER, serialized_file=pose_file)
    with serve(store, settings={"max_request_size": MAX_REQUEST_BYTES}, engine=engine) as running:
        yield running


@pytest.fixture
def token(server):
    return json.loads(server.key_file.read_text())["inference"]["key"]


@pytest.fixture
def predict(programs, server, tmp_path):
    """Runs the program in a folder that holds the key file. Later options override earlier."""
    shutil.copy(server.key_file, tmp_path)

    def run(model, *options, send=None):
        command = [programs / "predict", model, "--address", server.address, "--output", "reply"]
        if send is not None:
            (tmp_path / "request").write_bytes(send)
            command += ["--input", "request"]
        done = subprocess.run(
            [*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        if not done.returncode:
            done.value = decode((tmp_path / "reply").read_bytes())
        return done

    return run


def assert_fails(run, *texts):
    assert (run.returncode, run.stdout) == (1, "")
    assert all(text in run.stderr for text in texts), run.stderr


def test_it_gets_the_same_tensor_as_the_python_client(predict, server):
    image = torch.rand(1, 3, 320, 256)
    run = predict("pose", "--version", "1.0", send=encode(image))
    assert run.stdout == "tensor: Float [1, 17, 80, 64]\n", run.stderr
    with server.client() as client:
        assert_same(run.value, client.predict("pose", image))


def test_without_an_input_it_sends_an_image(predict):
    assert predict("pose").stdout == "tensor: Float [1, 17, 80, 64]\n"


def test_every_dtype_and_a_reply_over_grpcs_default_limit(predict):
    value = {"all": [noise(dtype, 2, 3) for dtype in ALL_DTYPES], "big": torch.rand(3 * 2**20)}
    assert_same(predict("probe", send=encode(("echo", value))).value, value)


def test_the_key_comes_from_an_option_too(predict, token, tmp_path):
    (tmp_path / "key_file.json").rename(tmp_path / "elsewhere.json")
    request = encode(("echo", 7))
    assert predict("probe", "--token", token, send=request).value == 7
    assert predict("probe", "--key-file", "elsewhere.json", send=request).value == 7
    assert_fails(predict("probe", send=request), "the key is missing")


def test_a_key_lying_here_goes_only_to_an_address_known_to_be_local(predict, server):
    same_server = f"ipv4:{server.address}"
    assert_fails(predict("pose", "--address", same_server), "the key is missing")
    assert predict("pose", "--address", same_server, "--key-file", "key_file.json").returncode == 0


@pytest.mark.engines("native", "torchserve")
def test_a_listener_beside_the_server_gets_no_key(predict, server):
    port = port_of(server.address)
    with stranger("[::1]", port) as (beside, keys), stranger("127.0.0.1") as (elsewhere, more):
        assert predict("pose", "--address", f"localhost:{port}").returncode == 0
        assert keys == []
        for address in (beside, elsewhere):
            assert_fails(predict("pose", "--address", address), "the key is missing")
    assert keys == more == [None]


@pytest.mark.engines("native", "torchserve")
def test_the_key_of_a_torchserve_that_has_no_link_is_found(predict, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert predict("pose").returncode == 0


def test_a_bad_key_is_not_printed(predict, tmp_path):
    (tmp_path / "cut.json").write_text('{"inference": {"key": "secret')
    for options, text in [
        (("--token", "secret"), "missing, wrong or expired"),
        (("--token", "secret\n"), "printable ASCII"),
        (("--key-file", "cut.json"), "cut.json is not TorchServe's JSON"),
    ]:
        run = predict("pose", *options)
        assert_fails(run, text)
        assert "secret" not in run.stderr


def test_a_handlers_error_has_its_code_and_text(predict):
    run = predict("probe", send=encode(("refuse", "no café")))
    assert_fails(run, "InvalidInput: no café (request ")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["nope"], "Model not found"),
        (["pose", "--version", "9"], "does not exist"),
        (["pose", "--input", "absent"], "cannot read absent: No such file"),
        (["pose", "--input", "key_file.json"], "expected a tensorferry message"),
        (["pose", "--timeout", "soon"], "got soon"),
        (["pose", "--colour", "red"], "usage: predict"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_a_mistake_gets_one_clear_message(predict, arguments, text):
    assert_fails(predict(*arguments), text)


def test_a_request_over_the_servers_limit(predict):
    run = predict("probe", send=encode(("echo", bytes(MAX_REQUEST_BYTES))))
    assert_fails(run, "max_request_size")


def test_a_port_where_nothing_listens(predict):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert_fails(predict("pose", "--address", address), address, "nothing answers")


def test_a_request_written_in_cpp_can_choose_outputs(cpp, server, token):
    x = torch.rand(2)
    request = cpp("outputs", encode(("echo", {"a": x, "b": x + 1, "c": [x + 2, x + 3]})))
    _, _, reply = http(f"{server.http_address}/predictions/probe", token, request)
    assert_same(decode(reply), {"b": x + 1, "c.0": x + 2})


def test_stock_safetensors_over_http_needs_none_of_our_code(predict, server, token):
    request = safetensors.torch.save({"tensor": torch.rand(1, 3, 320, 256)})
    _, _, reply = http(f"{server.http_address}/predictions/pose", token, request)
    assert_same(safetensors.torch.load(reply), {"tensor": predict("pose", send=request).value})


def test_the_deadline_ends_the_call(predict):
    run = predict("probe", "--timeout", "0.2", send=encode(("sleep", 1.5)))
    assert_fails(run, "--timeout")
