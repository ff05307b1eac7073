"""Plays a platform around `serve`. It opens ports, so it runs under scripts/offline.sh."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from benchmarks import archiver
from tests.paths import PROBE, TEST_HANDLERS
from tests.served.helpers import WITH_DEFAULT_SIGNALS, eventually, http

SERVE = [*WITH_DEFAULT_SIGNALS, sys.executable, "-m", "tensorferry", "serve"]
HEALTH = "/v1/endpoints/12/deployedModels/34"
VERTEX = {
    "AIP_HTTP_PORT": "8501",
    "AIP_HEALTH_ROUTE": HEALTH,
    "AIP_PREDICT_ROUTE": f"{HEALTH}:predict",
    "AIP_STORAGE_URI": "gs://bucket/models/7",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:4443",
}
SAGEMAKER = {
    "SAGEMAKER_BIND_TO_PORT": "9000",
    "SAGEMAKER_MODEL_SERVER_WORKERS": "2",
    "TS_MANAGEMENT_ADDRESS": "http://127.0.0.1:9001",
    "TS_MAX_REQUEST_SIZE": "1000",
}


class Bucket(BaseHTTPRequestHandler):
    """Lists and gives objects, as Cloud Storage's JSON API does."""

    objects = {}
    may_answer = threading.Event()

    def do_GET(self):
        self.may_answer.wait()
        url = urllib.parse.urlsplit(self.path)
        if name := urllib.parse.unquote(url.path.partition("/o/")[2]):
            body = self.objects[name]
        else:
            prefix = dict(urllib.parse.parse_qsl(url.query)).get("prefix", "")
            items = [{"name": name} for name in self.objects if name.startswith(prefix)]
            body = json.dumps({"items": items}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def container(variables, *arguments):
    with subprocess.Popen([*SERVE, *arguments], env=os.environ | variables) as process:
        try:
            yield
        finally:
            process.terminate()
    assert process.returncode == 0


def call(port, path, document=None):
    """(status, document)"""
    body = None if document is None else json.dumps(document).encode()
    status, _, reply = http(f"http://127.0.0.1:{port}{path}", "", body, "application/json")
    return status, json.loads(reply)


def await_health(port, path):
    def is_healthy():
        with contextlib.suppress(OSError):
            return call(port, path)[0] == 200

    assert eventually(is_healthy, 120)


def open_ports():
    listening = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN"]
    return [port for ip, port in listening if ip != "127.0.0.1"]


def takes_connections(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def sagemaker(archive):
    with container(SAGEMAKER, "--cloud=sagemaker", archive.parent):
        await_health(9000, "/ping")
        assert open_ports() == [9000]
        assert not takes_connections(8082)  # another container of the pipeline may want it
        assert call(9000, "/invocations", [[1, 2]]) == (200, [[2, 4]])
        assert call(9000, "/invocations", [[1, 2]] * 500)[0] == 413
        assert len(call(9001, "/models/affine")[1][0]["workers"]) == 2


def vertex(_):
    with tempfile.TemporaryDirectory() as name:
        (config := Path(name, "config.yaml")).write_text("tensorferry: {uses: [helper]}")
        handler = TEST_HANDLERS / "affine.py"
        main = archiver.archive(Path(name), "main", handler, config_file=config).read_bytes()
        helper = archiver.archive(Path(name), "helper", PROBE).read_bytes()
    Bucket.objects = {
        "models/7/": b"",
        "models/7/helper.mar": helper,
        "models/7/main.mar": main,
        "models/70/other.mar": b"another model's",
        "astray/../outside.mar": b"",
    }
    bucket = ThreadingHTTPServer(("127.0.0.1", 4443), Bucket)
    threading.Thread(target=bucket.serve_forever, daemon=True).start()
    with container(VERTEX, "--cloud=vertex"):
        assert eventually(lambda: takes_connections(8501), 120)  # though it has no model yet
        Bucket.may_answer.set()
        await_health(8501, HEALTH)
        assert open_ports() == [8501]
        answer = call(8501, f"{HEALTH}:predict", {"instances": [[1, 2], [3, 4]]})
        assert answer == (200, {"predictions": [[2, 4], [6, 8]]})
        assert call(8501, f"{HEALTH}:predict", {"instances": [[1]]})[0] == 400
        assert call(8501, f"{HEALTH}:predict", [[1, 2]]) == (200, [[2, 4]])  # as by rawPredict
    for place, said in [("astray", "leads out of its folder"), ("none", "none to be a folder")]:
        variables = os.environ | VERTEX | {"AIP_STORAGE_URI": f"gs://bucket/{place}"}
        run = subprocess.run([*SERVE, "--cloud=vertex"], env=variables, capture_output=True)
        assert said in run.stderr.decode()


def neither(archive):
    stray = {**SAGEMAKER, **VERTEX, "TS_DISABLE_TOKEN_AUTHORIZATION": "true"}
    with container(stray, archive):
        await_health(8080, "/v2/health/ready")
        assert open_ports() == []
        assert not any(map(takes_connections, [8501, 9000]))
        for path in ("/invocations", f"{HEALTH}:predict"):
            assert call(8080, path, [[1, 2]])[1]["type"] == "InvalidKeyException"


if __name__ == "__main__":
    assert os.environ["TENSORFERRY_OFFLINE"]
    globals()[sys.argv[1]](Path(sys.argv[2]))
