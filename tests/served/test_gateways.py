"""Real TorchServe, behind something that fails calls in its own ways."""

import contextlib
import itertools
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import tensorferry
from tensorferry.client.grpc.envelope import SERVICE

DATA, RST_STREAM, CANCEL, INTERNAL_ERROR = 0, 3, 8, 2


@contextlib.contextmanager
def resetting_once(server, code):
    """Relays one connection, and turns its first large reply into a reset."""
    host, port = server.address.split(":")

    def relay(listener):
        with listener.accept()[0] as near, socket.create_connection((host, port)) as far:
            answers = threading.Thread(target=relay_answers, args=(far, near))
            answers.start()
            with contextlib.suppress(OSError):
                while data := near.recv(2**16):
                    far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)
            answers.join()

    def relay_answers(far, near):
        has_reset = False
        with contextlib.suppress(OSError), far.makefile("rb") as frames:
            while head := frames.read(9):
                body = frames.read(int.from_bytes(head[:3], "big"))
                if head[3] == DATA and len(body) > 1000 and not has_reset:
                    head = bytes([0, 0, 4, RST_STREAM, 0]) + head[5:]
                    body, has_reset = struct.pack("!I", code), True
                near.sendall(head + body)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("code", [CANCEL, INTERNAL_ERROR])
def test_a_reset_is_not_too_large_and_is_tried_again(server, token, code):
    request = ("echo", bytes(10_000))
    with (
        resetting_once(server, code) as address,
        tensorferry.Client(address, token=token, retries=0) as client,
        pytest.raises(tensorferry.Unavailable, match="RST_STREAM"),
    ):
        client.predict("probe", request)
    with (
        resetting_once(server, code) as address,
        tensorferry.Client(address, token=token) as client,
    ):
        assert client.predict("probe", request) == request[1]


def test_wait_ready_without_a_timeout_outlasts_a_gateways_deadline(server, token):
    tries = itertools.count()

    def forward(request, context):
        if next(tries) < 2:
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "upstream timeout")
        metadata = [("authorization", f"Bearer {token}")]
        return channel.unary_unary(f"{SERVICE}/Predictions")(request, metadata=metadata)

    methods = {"Predictions": grpc.unary_unary_rpc_method_handler(forward)}
    with grpc.insecure_channel(server.address) as channel, ThreadPoolExecutor(1) as pool:
        gateway = grpc.server(pool, [grpc.method_handlers_generic_handler(SERVICE[1:], methods)])
        port = gateway.add_insecure_port("127.0.0.1:0")
        gateway.start()
        try:
            with tensorferry.Client(f"127.0.0.1:{port}", timeout=None) as client:
                with pytest.raises(tensorferry.Timeout, match="no answer in time"):
                    client.predict("probe", ("echo", 1))
                client.wait_ready("probe", timeout=None)
        finally:
            gateway.stop(None).wait()
    assert next(tries) == 3
