import contextlib
import hashlib
import hmac
import json
import os
import socket
import struct
import threading

import grpc

import tensorferry
from tensorferry.client.grpc import envelope
from tensorferry.wire.encoder import Message
from tests.served.helpers import eventually, http, key_of

CALL, REPLY, DECLINED, QUEUE_FULL = 1, 2, 3, 4


def route(client, model="probe", **options):
    return client.predict(model, ("route",), **options)


def go_direct(client, model="probe", **options):
    """Returns once the client holds a lease."""
    assert eventually(lambda: route(client, model, **options)["direct"])


def manage(server, path, method="PUT", key="management"):
    url = f"{server._settings['management_address']}/{path}"
    assert http(url, key_of(server, key), method=method)[0] == 200


def lease_from(server, model="probe"):
    """This and `Raw` follow docs/protocol.md, and share no code with the client's direct path."""
    tag = "0123456789abcdef"
    question = Message(None, {"ask": "ready", "accept": 2**30, "lease": tag}).to_bytes()
    with grpc.insecure_channel(server.address) as channel:
        response = channel.unary_unary(f"{envelope.SERVICE}/Predictions")(
            envelope.request_of_fields(model, "", {"data": question}),
            metadata=[("authorization", f"Bearer {key_of(server)}")],
            timeout=30,
        )
    reply = bytes(envelope.prediction_in(response))
    assert reply.endswith(tag.encode())
    return json.loads(reply[-20 - int.from_bytes(reply[-20:-16], "little") : -20])


def live_lease(server, model="probe"):
    """A model whose last call was slow grants none until it has had a quick one."""
    with server.client(direct=False) as client:
        route(client, model)
    return lease_from(server, model)


class Raw:
    """A connection to a worker, by hand."""

    def __init__(self, lease):
        self.token = bytes.fromhex(lease["token"])
        self.name, port = lease["workers"][0]
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def greet(self):
        """The worker's word: welcome, expired, or None if it hangs up."""
        nonce = os.urandom(16)

        def proof(role):
            text = f"{role} {self.name} ".encode() + nonce
            return hmac.digest(self.token[16:], text, hashlib.sha256)[:16]

        self.socket.sendall(b"TFg1" + self.token[:16] + nonce + proof("client"))
        answer = self.read(16)
        return next((role for role in ("welcome", "expired") if answer == proof(role)), None)

    def frame(self, value, size=None, call=None, seconds=30):
        message = Message(value, call).to_bytes()
        size = len(message) if size is None else size
        return struct.pack("<4sIQd32s8x", b"TFd1", CALL, size, seconds, self.token) + message

    def call(self, value, **how):
        self.socket.sendall(self.frame(value, **how))
        return self.reply()

    def reply(self):
        """The value, another kind of frame, or None if the worker hangs up."""
        if not (head := self.read(64)):
            return None
        _, kind, size = struct.unpack_from("<4sIQ", head)
        if kind != REPLY:
            return kind
        body = self.read(size)
        return json.loads(body) if body[7:8] != b"\0" else [tensorferry.decode(body)]

    def read(self, size):
        data = bytearray()
        with contextlib.suppress(ConnectionResetError):
            while len(data) < size and (part := self.socket.recv(size - len(data))):
                data += part
        return bytes(data)


@contextlib.contextmanager
def relay(port):
    """Passes 127.0.0.2's port on to 127.0.0.1's, and gives the bytes that callers sent."""
    seen, opened = bytearray(), []

    def pump(source, target, record):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                record.extend(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                opened.extend([listener.accept()[0], socket.create_connection(("127.0.0.1", port))])
                for ends, record in ((opened[-2:], seen), (opened[:-3:-1], bytearray())):
                    threading.Thread(target=pump, args=[*ends, record], daemon=True).start()

    with socket.create_server(("127.0.0.2", port)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield seen
        finally:
            for each in [listener, *opened]:
                with contextlib.suppress(OSError), each:
                    each.shutdown(socket.SHUT_RDWR)


def port_of(server):
    return int(server.address.rpartition(":")[2])
