"""`Raw` and what it uses follow docs/protocol.md and docs/wire-format.md, with no code of ours."""

import contextlib
import fcntl
import json
import math
import mmap
import os
import resource
import socket
import struct
import tempfile
import urllib.parse
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.archiver import archive
from tests.served.helpers import eventually, http, key_of

MIB = 2**20
MAX_REQUEST = 50 * MIB
CALL, REPLY, VALUE, SHARED, FAILURE, CLOSING = range(1, 7)
STREAM_OPTIONS = {"accept": 2**28, "stream": True, "values": True}

_HEAD = struct.Struct("<4sHHQd")


def message(value, call=None):
    """For tuples, lists, JSON's own values, and bytes."""
    header, data = {}, bytearray()

    def plain(part):
        if isinstance(part, bytes):
            name, span = f"bytes{len(header)}", [len(data), len(data) + len(part)]
            header[name] = {"dtype": "U8", "shape": [len(part)], "data_offsets": span}
            data.extend(part)
            return {"bytes": name}
        if isinstance(part, tuple):
            return {"tuple": [plain(each) for each in part]}
        return [plain(each) for each in part] if isinstance(part, list) else part

    fields = {"version": 1, "value": plain(value), "call": call or {}}
    text = json.dumps({"__metadata__": {"tensorferry": json.dumps(fields)}, **header}).encode()
    return len(text).to_bytes(8, "little") + text + data


def value_in(body):
    """A message's value, with each tensor as its bytes. Or a notice, or an error's JSON."""
    if body[7:8] != b"\0":
        return json.loads(body)
    start = 8 + int.from_bytes(body[:8], "little")
    header = json.loads(body[8:start])

    def built(part):
        if isinstance(part, list):
            return [built(each) for each in part]
        if not isinstance(part, dict):
            return part
        [(kind, content)] = part.items()
        if kind in ("tensor", "bytes"):
            first, last = header[content]["data_offsets"]
            return body[start + first : start + last]
        return dict(built(content)) if kind == "dict" else built(content)

    fields = json.loads(header["__metadata__"]["tensorferry"])
    return fields["notice"] if "notice" in fields else built(fields["value"])


def frame(body, description, *, kind=CALL, size=None, seconds=math.inf):
    text = description if isinstance(description, bytes) else json.dumps(description).encode()
    size = len(body) if size is None else size
    return _HEAD.pack(b"TFd2", kind, len(text), size, seconds) + text + body


def call_frame(value, model="probe", **description):
    return frame(message(value), {"model": model, **description})


def stream_frame(value, model="probe"):
    return frame(message(value, STREAM_OPTIONS), {"model": model, "encoding": "stream"})


def upgrade_head(key, **headers):
    headers = {"host": "test", "connection": "Upgrade", "upgrade": "tensorferry", **headers}
    headers |= {"authorization": f"Bearer {key}"} if key else {}
    lines = [f"{name.replace('_', '-')}: {text}" for name, text in headers.items()]
    return "\r\n".join(["GET /tensorferry/direct HTTP/1.1", *lines, "", ""]).encode()


class Frame(NamedTuple):
    kind: int
    description: dict
    body: bytes

    @property
    def value(self):
        return value_in(self.body)


class Memory:
    """A segment. It takes memory only as it is used."""

    def __init__(self, size):
        self._fd = os.memfd_create("tensorferry", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        os.ftruncate(self._fd, 64 + size)
        fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._mapping = mmap.mmap(self._fd, 0)
        self._mapping[:16] = secret = os.urandom(16)
        self.reference = [os.getpid(), self._fd, secret.hex()]
        self.header = ",".join(map(str, self.reference))

    def write(self, data):
        self._mapping[64 : 64 + len(data)] = data
        return len(data)

    def read(self, size):
        return self._mapping[64 : 64 + size]

    def __del__(self):
        os.close(self._fd)


class Raw:
    """A connection, by hand."""

    frames_read = 0

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self._input = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._input.close()
        self.socket.close()

    def send(self, data):
        """The server may hang up before it has read it all."""
        with contextlib.suppress(ConnectionError):
            self.socket.sendall(data)

    def read(self, size=-1):
        """Less if the server hangs up, and nothing if it resets the connection."""
        with contextlib.suppress(ConnectionResetError):
            return self._input.read(size)
        return b""

    def await_bytes(self):
        assert self._input.peek(1)

    def response(self):
        """An HTTP response's status, headers and JSON."""
        status = int(self._input.readline().split()[1])
        lines = (line.decode().partition(":") for line in iter(self._input.readline, b"\r\n"))
        headers = {name.lower(): text.strip() for name, _, text in lines}
        body = self.read(int(headers.get("content-length", 0)))
        return status, headers, json.loads(body) if body[:1] == b"{" else body

    def frame(self):
        """None if the server hangs up first."""
        if len(head := self.read(_HEAD.size)) < _HEAD.size:
            return None
        magic, kind, description_size, size, _ = _HEAD.unpack(head)
        assert magic == b"TFd2"
        self.frames_read += 1
        description = json.loads(self.read(description_size) or "{}")
        return Frame(kind, description, body) if len(body := self.read(size)) == size else None

    def reply(self):
        got = self.frame()
        assert got.kind == REPLY, got
        return got.value

    def failure(self):
        got = self.frame()
        assert got.kind == FAILURE, got
        return json.loads(got.body)

    def call(self, value, model="probe", **description):
        self.send(call_frame(value, model, **description))
        return self.reply()


def upgraded(server, first=b"", **headers):
    """A connection of the direct protocol, on which `first` has been sent."""
    raw = Raw(port_of(server))
    raw.send(upgrade_head(key_of(server), **headers))
    status, raw.welcome, _ = raw.response()
    assert status == 101
    raw.send(first)
    return raw


def posted(server, model, body, route="predictions"):
    """An HTTP connection whose request has been sent."""
    connection = HTTPConnection("127.0.0.1", http_port_of(server), timeout=60)
    headers = {"Authorization": f"Bearer {key_of(server)}"}
    headers["Content-Type"] = "application/octet-stream"
    connection.request("POST", f"/{route}/{model}", body, headers)
    return contextlib.closing(connection)


class Plain:
    """An archive of plain_handler.py, and the files through which a test steers it."""

    def __init__(self, folder, name, **config):
        self._folder = folder
        self.set_fate("")
        config_file = folder / "config.yaml"
        config_file.write_text(json.dumps({"folder": str(folder), **config}))
        handler = Path(__file__).with_name("plain_handler.py")
        self.archive = archive(folder, name, handler, config_file=config_file)

    def set_fate(self, fate):
        (self._folder / "fate").write_text(fate)

    def loads(self):
        return [json.loads(line) for line in (self._folder / "loads").read_text().split("\n")[:-1]]


def plain_call(server, model):
    with posted(server, model, b"about") as connection:
        return json.loads(connection.getresponse().read())


@contextlib.contextmanager
def busy(server, model="probe"):
    """Keeps one worker in a call. Gives that call's connection."""
    with tempfile.TemporaryDirectory() as folder:
        mark, gate = Path(folder, "mark"), Path(folder, "gate")
        steps = [("mark", (str(mark), 0, 1)), ("await_file", str(gate))]
        with upgraded(server, call_frame(("yield", steps), model)) as raw:
            assert eventually(mark.exists)
            try:
                yield raw
            finally:
                gate.touch()
                if not raw.frames_read:
                    raw.frame()


def route(client, model="probe", **options):
    return client.predict(model, ("route",), **options)


def manage(server, path, method="PUT", key="management", expected=200):
    status, _, body = http(
        f"{server.management_address}/{path}", key_of(server, key), method=method
    )
    assert status == expected, body
    return json.loads(body or "null")


def described(server, model):
    return manage(server, f"models/{model}", "GET")[0]


def await_queued(server, model, count):
    def queued():
        return described(server, model)["jobQueueStatus"]["pendingRequests"]

    assert eventually(lambda: queued() == count), queued()


def ready_workers(server, model):
    return {w["pid"] for w in described(server, model)["workers"] if w["status"] == "READY"}


def front_of(server):
    return psutil.Process(server._process.pid)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def many_descriptors():
    usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (usual, most))


def port_of(server):
    return int(server.address.rpartition(":")[2])


def http_port_of(server):
    return urllib.parse.urlsplit(server.http_address).port
