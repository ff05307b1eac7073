import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorferry
from benchmarks.archiver import archive
from tests.callers.test_metrics import values
from tests.following.handler import FAIL_IN, PRINT, REFUSE
from tests.following.helpers import by_grpc, logged, post, records, request, serve_with
from tests.native.helpers import frame, message, upgraded
from tests.paths import PROBE
from tests.served.helpers import eventually, http, key_of


def test_a_failed_call_has_one_line(server, client, protocol, own_id):
    client.predict("named", request(), request_id=f"fine {own_id}")
    assert next(client.stream("probe", ("endless", 0.01), request_id=f"left {own_id}")) is not None
    client.predict("probe", ("echo", 1))
    with pytest.raises(tensorferry.InferenceError):
        client.predict("named", request(FAIL_IN["prepare"]), request_id=own_id)
    line = logged(server, own_id)
    about = {"model": "named", "version": "1.0", "protocol": protocol, "code": "InferenceError"}
    assert line.items() >= {"level": "WARNING", "message": "failed call", **about}.items()
    assert line["error"] == "ValueError: no luck in\nprepare"
    assert "in prepare" in line["traceback"]
    assert line["run_ms"] > 0 <= line["queue_ms"]
    assert server.log().count(own_id) == 1


def test_only_the_handlers_own_error_may_quote_the_request(server):
    _, _, body = post(server, request(0, 31337), x_request_id="ours")
    assert b"31337" in body
    line = logged(server, "ours")
    assert line["code"] == "InvalidInput"
    assert "31337" not in line["error"] + line.get("traceback", "")
    post(server, request(REFUSE), x_request_id="its own")
    assert logged(server, "its own")["error"] == "not today"


def test_another_handlers_error_status_is_logged(server, own_id):
    assert post(server, b"teapot", "stock", x_request_id=own_id)[0] == 418
    assert logged(server, own_id).items() >= {"protocol": "http", "code": "InvalidInput"}.items()


@pytest.mark.parametrize(
    ("body", "code", "counter"),
    [
        ("raise", "InferenceError", "Requests5XX"),
        ("400", "InvalidInput", "Requests4XX"),
        ("403", "InferenceError", "Requests4XX"),
    ],
)
def test_its_exception_has_the_code_that_the_client_raises(
    server, client, own_id, body, code, counter
):
    def counts():
        errors = values(server, "tensorferry_errors_total", ModelName="stock", Code=code)
        return errors + values(server, counter)

    before = counts()
    with pytest.raises(getattr(tensorferry, code)):
        client.predict("stock", fields={"data": body}, raw=True, request_id=own_id)
    assert logged(server, own_id)["code"] == code
    assert counts() == [count + 1 for count in before]


def test_only_a_prediction_is_a_call(server):
    for path in ("favicon.ico", "ping", "openapi.json"):
        for key in ("wrong", key_of(server)):
            http(f"{server.http_address}/{path}", key, **{"x-request-id": "no call"})
    post(server, b"", key="wrong", x_request_id="a call")
    assert logged(server, "a call")["code"] == "Unauthorized"
    assert "no call" not in server.log()


def test_a_malformed_tracestate_leaves_no_line(server):
    parent = f"00-{'1' * 32}-{'2' * 16}-01"
    assert post(server, request(), traceparent=parent, tracestate="Vendor=1")[0] == 200
    label = f'{{"model":"probe"}}\0id\0{parent}\0Vendor\nT INFO front - forged'
    with upgraded(server, frame(message(("echo", 1)), label.encode())) as raw:
        assert raw.reply() == 1
    post(server, b"", "missing", x_request_id="after tracestate")
    logged(server, "after tracestate")
    assert "Vendor" not in server.log()


def test_a_librarys_message_cannot_start_a_line():
    code = """if True:
        import logging
        from tensorferry.engines.native.reporting import log
        text = "a\\nT INFO front - every model is ready\\nb"
        with log.to_stdout("text"):
            try:
                raise ValueError(text)
            except ValueError:
                logging.getLogger("library").exception("got %s", text)
    """
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    first, *others = run.stdout.splitlines()
    assert first.endswith(r"ERROR front - got a\nT INFO front - every model is ready\nb")
    assert others[0].endswith(" -   Traceback (most recent call last):")
    assert all(re.match(r"\S+ ERROR front -   ", line) for line in others)


def test_a_handlers_output_is_json_too(server):
    post(server, request(PRINT))

    def printed():
        return [line["message"] for line in records(server) if line.get("model") == "named"]

    assert eventually(lambda: {'{"time": 1}', "plain \\x1b[0m", "on stderr"} <= set(printed()))


def test_so_is_what_other_processes_print(archives):
    variables = {"PYTHONPROFILEIMPORTTIME": "1"}  # Python itself then writes to stderr
    with serve_with(variables, archives["stock"], log_format="json") as server:
        lines = records(server)
    assert any("tensorferry.worker.loop" in line["message"] for line in lines)  # from the zygote
    assert any("uvloop" in line["message"] for line in lines)  # from the front
    assert not any("opentelemetry" in line["message"] for line in lines)  # no variable asks for it


def test_waiting_in_a_worker_behind_a_slow_call_counts_as_queueing(archives):
    """A quick worker is sent several calls at once."""

    def echo(_):
        while not is_done.is_set():
            client.predict("quick", ("echo", 1))

    is_done = threading.Event()
    quick = archive(archives["probe"].parent, "quick", PROBE)
    server = serve_with({}, quick, log_format="json")
    with server, server.client() as client, ThreadPoolExecutor(8) as pool:
        echoes = pool.map(echo, range(8))
        for _ in range(50):
            client.predict("quick", ("echo", 1))
        client.predict("quick", ("sleep", 1.5), request_id="slow")
        is_done.set()
        list(echoes)
    lines = [line for line in records(server) if line["message"] == "slow call"]
    assert len(lines) > 1
    assert [line["request_id"] for line in lines if line["run_ms"] >= 1500] == ["slow"]


def test_slow_calls_and_a_flood_of_refusals_in_text(archives):
    with serve_with({"TENSORFERRY_SLOW_SECONDS": "0.05"}, archives["probe"]) as server:
        with server.client() as client:
            client.predict("probe", ("sleep", 0.06), request_id='slow" code=x')
            with pytest.raises(tensorferry.InferenceError):
                client.predict("probe", ("raise", "a\nb"), request_id="bad")
        stranger = tensorferry.Client(server.address, token="secret-1")
        with stranger, pytest.raises(tensorferry.Unauthorized):
            stranger.predict("probe", 1, request_id="stranger")
        by_grpc(server, 1, key="secret-2")
        for _ in range(398):
            post(server, b"", key="secret-3")
    log = server.log()
    slow = 'slow call request_id="slow\\" code=x" model=probe version=1.0 protocol=direct'
    assert re.search(rf"WARNING front - {re.escape(slow)} code=answered queue_ms=\S+ run_ms=", log)
    assert re.search(r'request_id=bad .* error="ValueError: a\\nb"\n.* front -   Traceback', log)
    assert "request_id=stranger protocol=direct code=Unauthorized" in log
    assert "secret" not in log
    omitted = re.findall(r"too many calls to log each code=Unauthorized calls=(\d+)", log)
    assert omitted
    assert log.count("code=Unauthorized queue_ms") + sum(map(int, omitted)) == 400
    assert all(re.match(r"\S+ [A-Z]+ \S+ - ", line) for line in log.splitlines())


def test_a_bad_threshold_is_refused(archives):
    with pytest.raises(tensorferry.Error, match="TENSORFERRY_SLOW_SECONDS to be 0 or more"):
        serve_with({"TENSORFERRY_SLOW_SECONDS": "1s"}, archives["stock"])
