import contextlib
import functools
import os
import secrets
import socket

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import TracerProvider

import tensorferry
from tests.following.collector import attributes
from tests.following.handler import FAIL_IN
from tests.following.helpers import by_grpc, held, logged, post, request, serve_with
from tests.served.helpers import eventually, key_of

STEPS = ["queue", "prepare", "forward", "finish"]
tracer = TracerProvider().get_tracer("test")


def traceparent(flags="01"):
    return f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-{flags}"


def failed(spans):
    return [name for name, span in spans.items() if span.status.code == Status.STATUS_CODE_ERROR]


def test_the_callers_span_is_the_parent(client, collector, protocol, own_id):
    with tracer.start_as_current_span("checkout") as own:
        client.predict("named", request(), request_id=own_id)
    call, steps = collector.call(own_id)
    assert int.from_bytes(call.trace_id, "big") == own.context.trace_id
    assert int.from_bytes(call.parent_span_id, "big") == own.context.span_id
    assert (call.name, call.kind) == ("predict named", Span.SPAN_KIND_SERVER)
    about = {"request_id": own_id, "model": "named", "version": "1.0", "protocol": protocol}
    assert attributes(call) == about
    ends = ((steps[name].start_time_unix_nano, steps[name].end_time_unix_nano) for name in STEPS)
    times = [
        call.start_time_unix_nano,
        *(t for both in ends for t in both),
        call.end_time_unix_nano,
    ]
    assert times == sorted(times)
    assert own.start_time < call.start_time_unix_nano < own.end_time
    assert not failed({"call": call, **steps})
    resource = collector.exports[0].resource_spans[0].resource
    assert attributes(resource)["service.name"] == "tensorferry"


def test_a_shared_pass_is_in_each_callers_trace(server, collector, gate):
    parents = {"over http": traceparent(), "over grpc": traceparent()}
    calls = [
        functools.partial(send, server, request(), x_request_id=name, traceparent=parent)
        for send, (name, parent) in zip((post, by_grpc), parents.items())
    ]
    with held(server, gate) as queue:
        queue(*calls)
    passes = []
    for name, parent in parents.items():
        call, steps = collector.call(name)
        assert parent == f"00-{call.trace_id.hex()}-{call.parent_span_id.hex()}-01"
        passes.append(attributes(steps["forward"]))
    assert passes[0] == passes[1]
    assert passes[0]["batch_size"] == 2


@pytest.mark.parametrize("hook", FAIL_IN)
def test_the_hook_that_failed_is_marked(server, collector, hook, own_id):
    post(server, request(FAIL_IN[hook]), x_request_id=own_id)
    call, steps = collector.call(own_id)
    assert failed({"call": call, **steps}) == ["call", hook]
    assert attributes(call)["error.type"] == "InferenceError"
    assert logged(server, own_id)["trace_id"] == call.trace_id.hex()
    everything = b"".join(export.SerializeToString() for export in collector.exports)
    assert b"no luck" not in everything
    assert key_of(server).encode() not in everything


def test_a_streams_forward_covers_its_values(client, collector, own_id):
    values = ("yield", [1, ("sleep", 0.05), ("raise", "no luck")])
    with pytest.raises(tensorferry.InferenceError):
        list(client.stream("probe", values, request_id=own_id))
    _, steps = collector.call(own_id)
    assert steps.keys() == {"queue", "forward"}
    assert failed(steps) == ["forward"]
    assert steps["forward"].end_time_unix_nano - steps["forward"].start_time_unix_nano > 5e7


def test_which_calls_have_spans(server, collector):
    post(server, request(), x_request_id="unsampled", traceparent=traceparent("00"))
    post(server, request(), key="wrong", x_request_id="stranger", traceparent=traceparent())
    post(server, request(), "missing", x_request_id="refused")
    post(server, b"x", "stock", x_request_id="malformed", traceparent="00-nonsense")
    call, steps = collector.call("malformed")
    assert (call.parent_span_id, list(steps)) == (b"", ["queue"])
    call, steps = collector.call("refused")
    assert (call.name, call.status.message, steps) == ("predict", "ModelNotFound", {})
    traced = {attributes(span).get("request_id") for span in collector.spans()}
    assert not traced & {"unsampled", "stranger"}


def test_export_by_grpc_sends_the_last_spans_at_the_end(archives, collector, own_id):
    variables = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.grpc_endpoint,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
        "OTEL_SERVICE_NAME": "shop",
        "no_proxy": "*",
    }
    with serve_with(variables, archives["stock"]) as server:
        post(server, b"x", "stock", x_request_id=own_id)
    collector.call(own_id)
    assert attributes(collector.exports[-1].resource_spans[0].resource)["service.name"] == "shop"


def test_a_collector_that_never_answers_holds_up_nothing(archives):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600000",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
            "no_proxy": "*",
        }
        silent.settimeout(60)
        with contextlib.ExitStack() as later, serve_with(variables, archives["stock"]) as server:
            post(server, b"x", "stock")
            later.enter_context(silent.accept()[0])
            assert [post(server, b"x", "stock")[0] for _ in range(5)] == [200] * 5
    assert server._process._launcher.returncode == 0  # it ended by itself


def test_without_the_extra_the_server_says_so_and_serves(archives, collector, tmp_path, capsys):
    (tmp_path / "opentelemetry.py").write_text("raise ImportError('not installed')")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_endpoint, "PYTHONPATH": paths}
    with serve_with(variables, archives["stock"], log_format="json") as server:
        assert post(server, b"x", "stock")[0] == 200
    assert "pip install 'tensorferry[otel]'" in capsys.readouterr().err


def test_a_call_to_another_model_is_in_its_callers_trace(client, collector, own_id):
    def calls():
        spans = (s for s in collector.spans() if attributes(s).get("request_id") == own_id)
        return {span.name: int.from_bytes(span.trace_id, "big") for span in spans}

    with tracer.start_as_current_span("checkout") as own:
        client.predict("calling", ("probe", ("echo", 1)), request_id=own_id)
    assert eventually(lambda: len(calls()) == 2)
    assert calls() == dict.fromkeys(["predict calling", "predict probe"], own.context.trace_id)
