import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorferry
from tensorferry.client.call import Call
from tensorferry.client.runtimes import run_now
from tests.managed.helpers import hold_worker
from tests.served.helpers import each_protocol, eventually, spied, worker_pid

pytestmark = pytest.mark.engines("native", "torchserve")


@pytest.fixture
def patient(server, direct):
    with server.client(retries=50, direct=direct) as client:
        yield spied(client)


@each_protocol
def test_a_call_outlives_its_worker(patient, tmp_path):
    before = worker_pid(patient)
    assert patient.predict("probe", ("die_once", str(tmp_path / "mark"))) != before


@each_protocol
def test_a_request_that_kills_its_worker_does_so_only_twice(server, direct):
    with server.client(direct=direct) as client:
        with pytest.raises(tensorferry.Unavailable, match="tried 2 times"):
            client.predict("probe", ("die",))
        client.wait_ready("probe")


@each_protocol
def test_a_stream_is_tried_again_only_before_its_first_value(patient, tmp_path):
    request = (
        "yield",
        [("die_once", str(tmp_path / "a")), 1, ("sleep", 0.3), ("die_once", str(tmp_path / "b"))],
    )
    values = patient.stream("probe", request)
    assert [next(values) for _ in range(3)][1:] == [1, None]
    with pytest.raises(tensorferry.Unavailable, match="died during the call") as caught:
        next(values)
    assert caught.type is tensorferry.Unavailable
    patient.wait_ready("probe")


@pytest.mark.parametrize(
    ("model", "value"),
    [("probe", ("raise", "x")), ("probe", ("refuse", "x")), ("posy", 1), ("existing", 1)],
)
@each_protocol
def test_what_would_fail_again_is_tried_once(patient, model, value, direct):
    call = Call(model, None, 30)
    with pytest.raises(tensorferry.Error):
        run_now(patient._predict(call, value))
    assert (call.tried_at, len(patient.rpcs)) == (None, int(not direct))


@each_protocol
def test_work_whose_caller_has_given_up_is_skipped(client, tmp_path):
    before = client.predict("probe", ("slow_count", 0))
    mark, go = tmp_path / "mark", tmp_path / "go"
    with ThreadPoolExecutor(6) as pool:
        pool.submit(hold_worker, client, "probe", mark, go)
        try:
            assert eventually(mark.exists)
            request = "probe", ("slow_count", 0)
            calls = [pool.submit(client.predict, *request, timeout=0.2) for _ in range(5)]
            assert all(type(call.exception()) is tensorferry.Timeout for call in calls)
            time.sleep(1)  # a worker's estimate of a deadline errs on the late side
        finally:
            go.touch()
    assert client.predict("probe", ("slow_count", 0)) == before + 1


@pytest.mark.parametrize("jump", [-1e6, 1e6])
def test_a_caller_whose_clock_jumps_loses_no_call(by_grpc, monkeypatch, jump):
    client = by_grpc

    class Clock:
        @staticmethod
        def monotonic():
            return time.monotonic() + jump

    before = client.predict("probe", ("slow_count", 0))
    with monkeypatch.context() as patch:
        patch.setattr("tensorferry.client.grpc.rpcs.time", Clock)
        patch.setattr("tensorferry.client.call.time", Clock)
        assert client.predict("probe", ("slow_count", 0)) == before + 1
    assert client.predict("probe", ("slow_count", 0)) == before + 2


@each_protocol
def test_deadlines_that_fall_on_a_reply_cost_no_answer_its_caller(patient):
    for number in range(60):
        with contextlib.suppress(tensorferry.Timeout):
            assert patient.predict("probe", ("echo", number), timeout=number / 20_000) == number
        assert patient.predict("probe", ("echo", -number)) == -number
