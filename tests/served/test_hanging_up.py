"""A caller that has left takes no more of a worker's time, whichever protocol it used."""

import contextlib

import grpc
import pytest

from tensorferry import encode
from tensorferry.wire.encoder import Message
from tests.served.helpers import busy, connect, eventually, post_bytes, queued

pytestmark = [pytest.mark.engines("native", "ray"), pytest.mark.usefixtures("same_worker")]


@pytest.fixture(params=["HTTP", "Predictions", "StreamPredictions"])
def calling(request, server, token, generated):
    """Starts a call to the probe, and hangs up at the end of the `with`."""
    messages, services = generated

    @contextlib.contextmanager
    def by_http(value):
        with connect(server.http_address) as connection:
            connection.sendall(post_bytes("predictions/probe", token, encode(value)))
            yield

    @contextlib.contextmanager
    def by_grpc(value):
        sent = messages.PredictionsRequest(model_name="probe", input={"data": encode(value)})
        with grpc.insecure_channel(server.address) as channel:
            method = getattr(services.InferenceAPIsServiceStub(channel), request.param)
            start = getattr(method, "future", method)
            call = start(sent, metadata=[("authorization", f"Bearer {token}")])
            yield
            call.cancel()

    return by_http if request.param == "HTTP" else by_grpc


@pytest.mark.engines("native")
def test_a_queued_call_is_dropped(server, client, calling, tmp_path):
    with busy(client, tmp_path):
        with calling(("mark", (str(tmp_path / "ran"), 0, 0))):
            assert eventually(lambda: queued(server, "probe") == 1)
        assert eventually(lambda: queued(server, "probe") == 0)
    client.predict("probe", ("status",))
    assert not (tmp_path / "ran").exists()


def test_a_generator_is_closed(client, calling, tmp_path):
    marks = tmp_path / "marks"
    with calling(("yield", [("mark", (str(marks), 0.02, 0))] * 1000)):
        assert eventually(marks.exists)
    client.predict("probe", ("status",))
    assert len(marks.read_text()) < 1000


def test_a_generator_is_closed_if_its_caller_leaves_while_a_value_is_being_sent(
    client, stock_call, tmp_path
):
    marks = tmp_path / "marks"
    values = [("zeros", 2**22)] * 16 + [("mark", (str(marks), 0.02, 0))] * 1000
    data = Message(("yield", values), {"stream": True, "values": True, "accept": 2**30}).to_bytes()
    unread = stock_call("StreamPredictions", "probe", data=data)
    assert eventually(lambda: marks.exists() and len(marks.read_text()) > 50)
    unread.cancel()
    client.predict("probe", ("status",))
    assert len(marks.read_text()) < 1000


@pytest.mark.parametrize("protocol", ["HTTP", "gRPC"])
def test_a_stock_handlers_stream_is_ended(server, token, stock_call, rpc, protocol):
    before = rpc("Predictions", "stock", action=b"pid")
    if protocol == "gRPC":
        call = stock_call("StreamPredictions", "stock", action=b"endless")
        assert next(call).prediction == b"more "
        call.cancel()
    else:
        with connect(server.http_address) as connection, connection.makefile("rb") as lines:
            connection.sendall(post_bytes("predictions/stock", token, b"", "X-Action: endless"))
            assert b"more \r\n" in lines
    assert rpc("Predictions", "stock", action=b"pid") == before
