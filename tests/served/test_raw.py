"""Replies as they came, from a handler that knows nothing of tensorferry."""

import asyncio
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tensorferry
from tests.served.helpers import each_protocol
from tests.served.test_predict_command import predict  # noqa: F401
from tests.values import assert_same


def png(column):
    pixels = np.zeros((4, 10), np.uint8)
    pixels[:, column] = 255
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def fields(form):
    return {"data": png(7), "form": form}


@pytest.mark.parametrize("form", ["number", "json", "error", "image", "nothing"])
@each_protocol
def test_a_reply_is_what_torchserves_own_stubs_get(client, stock_call, form):
    expected = stock_call("Predictions", "classifier", data=png(7), form=form.encode()).prediction
    assert_same(client.predict("classifier", fields=fields(form), raw=True), expected)


def test_the_async_client(server):
    async def ask():
        async with tensorferry.AsyncClient(server.address) as client:
            with pytest.raises(tensorferry.DecodeError, match="pass raw=True"):
                await client.predict("classifier", fields=fields("number"))
            return await client.predict("classifier", fields=fields("number"), raw=True)

    assert asyncio.run(ask()) == b"7"


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"fields": fields("number")}, "it is b'7'"),
        ({"fields": fields("json")}, "JSON or list text"),
        ({"fields": fields("image")}, "a PNG image"),
        ({"fields": fields("nothing")}, "it is empty"),
        ({"value": "greet"}, "it is b'hello'"),
    ],
)
@each_protocol
def test_without_raw_the_error_says_what_came(client, request_, cause):
    pattern = f'model "classifier" is not a tensorferry message.*{cause}.*pass raw=True'
    with pytest.raises(tensorferry.DecodeError, match=pattern):
        client.predict("classifier", **request_)


@each_protocol
def test_a_value_is_sent_as_a_message_and_its_reply_comes_whole(client):
    assert client.predict("classifier", "greet", raw=True) == b"hello"
    value = {"a": 1, "b": torch.rand(2**19)}
    for _ in range(2):
        reply = client.predict("probe", ("echo", value), outputs=["b"], raw=True)
        assert_same(tensorferry.decode(reply), {"b": value["b"]})


@each_protocol
def test_errors_and_limits_hold(server, client, direct):
    with pytest.raises(tensorferry.InferenceError, match="server's log"):
        client.predict("classifier", fields={"data": b"no image"}, raw=True)
    with (
        server.client(max_reply_bytes=10, direct=direct) as small,
        pytest.raises(tensorferry.TooLarge),
    ):
        small.predict("classifier", fields=fields("image"), raw=True)
    with pytest.raises(TypeError, match="takes no device="):
        client.predict("classifier", fields=fields("image"), raw=True, device="cpu")
    with pytest.raises(TypeError, match="raw to be True or False"):
        client.predict("classifier", fields=fields("image"), raw="no")


@pytest.fixture
def raw(predict):  # noqa: F811
    for column in (3, 7):
        Path(f"{column}.png").write_bytes(png(column))
    for form in ("json", "image"):
        Path(form).write_text(form)
    return lambda words, status=0: predict(*words.split(), "--raw", status=status)


def test_the_command_prints_one_reply_as_it_came(raw):
    assert raw("classifier 7.png").output == "7"
    assert json.loads(raw("classifier data=3.png form=json").stdout) == {"column": 3}
    assert raw("classifier 3.png form=image").stdout_bytes == png(3)


def test_the_command_sends_nothing_but_the_file(raw, client):
    Path("x").write_bytes(tensorferry.encode(1))
    requests_before = client.predict("decoding", 1)[2]
    raw("decoding x --pick 2 --output seen.json")
    assert json.loads(Path("seen.json").read_text()) == requests_before + 1


def test_the_command_labels_several_replies_and_a_bad_file_fails_alone(raw):
    result = raw("classifier 3.png json absent 7.png", status=1)
    assert result.stdout == "[1/4] 3.png\n  3\n[4/4] 7.png\n  7\n"
    assert "[2/4] Error: json: the handler" in result.stderr
    assert "[3/4] Error: cannot read absent" in result.stderr
    assert "  a PNG image, " in raw("classifier 3.png 7.png form=image").stdout


def test_the_command_saves_replies(raw):
    raw("classifier 7.png --output label.txt")
    raw("classifier 7.png form=image --output same.png")
    raw("classifier 3.png 7.png --output out")
    saved = [Path(name).read_bytes() for name in ("label.txt", "same.png", "out/3.reply")]
    assert saved == [b"7", png(7), b"3"]


def test_the_command_reads_the_tensors_of_a_changed_handler(raw, client):
    Image.new("RGB", (256, 320), "red").save("red.jpg")
    assert "float32 [17, 80, 64]" in raw("existing red.jpg --output out.npy").stdout
    expected = client.predict("existing", fields={"data": Path("red.jpg").read_bytes()})
    assert_same(torch.from_numpy(np.load("out.npy")), expected)


def test_without_the_flag_the_command_points_to_it(predict):  # noqa: F811
    Path("7.png").write_bytes(png(7))
    Path("x.json").write_text('{"say": "greet"}')
    assert "give --raw" in predict("classifier", "7.png", status=1).stderr
    assert "as they came, give --raw" in predict("classifier", "x.json", status=1).stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("classifier 7.png --dtype uint8", 2, "takes no --dtype"),
        ("classifier 7.png data=3.png", 2, "leave out data="),
        ("classifier 7.png --output 7.png", 1, "got the input"),
        ("classifier 7.png --pick 0", 1, "leave out --pick and --to"),
        ("classifier 7.png --output out/ --to npy", 1, "leave out --pick and --to"),
        ("pose 7.png --output out", 1, "7.png: "),
    ],
)
def test_a_mistake_with_the_flag_saves_nothing(raw, words, status, message):
    assert message in raw(words, status).stderr
    assert not Path("out").exists()
