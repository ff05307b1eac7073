import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry
from tests.compat import aclosing
from tests.served.helpers import each_protocol, http
from tests.values import assert_same, noise

VALUES = [1, None, {"a": noise(torch.bfloat16, 2, 3)}, noise(torch.uint8, 9_000_000), b"", "end"]

pytestmark = [each_protocol, pytest.mark.usefixtures("same_worker")]


@pytest.mark.parametrize("values", [VALUES, [], [None]], ids=["several", "none", "a None"])
def test_each_value_arrives_and_predict_gives_them_as_a_list(client, values):
    assert_same(list(client.stream("probe", ("yield", values))), values)
    assert_same(client.predict("probe", ("yield", values)), values)


def test_http_gets_the_list(server, token):
    request = tensorferry.encode(("yield", [1, 2]))
    assert tensorferry.decode(
        http(f"{server.http_address}/predictions/probe", token, request)[2]
    ) == [1, 2]


def test_a_plain_forward_streams_its_one_value(client):
    assert list(client.stream("probe", ("echo", [1, 2]))) == [[1, 2]]


def test_outputs_apply_to_each_value(client):
    request = ("yield", [{"a": 1, "b": 2}, {"a": 3, "b": 4}])
    assert list(client.stream("probe", request, outputs=["b"])) == [{"b": 2}, {"b": 4}]
    assert client.predict("probe", request, outputs=["b"]) == [{"b": 2}, {"b": 4}]


def test_values_that_share_a_buffer_stay_apart(client):
    request = ("yield", [("scratch", 1), ("scratch", 2)])
    for values in (client.stream("probe", request), client.predict("probe", request)):
        assert [value[0].item() for value in values] == [1, 2]


@pytest.mark.parametrize(
    ("step", "kind", "cause"),
    [
        (("raise", "no luck"), tensorferry.InferenceError, "ValueError: no luck"),
        (("refuse", "not that"), tensorferry.InvalidInput, "not that"),
        (("unsendable", None), tensorferry.InferenceError, '"odd"'),
        (("zeros", 2**28), tensorferry.TooLarge, "max_response_size"),
    ],
)
def test_an_error_midway_comes_after_the_values_before_it(client, step, kind, cause):
    values = client.stream("probe", ("yield", [1, 2, step, 3]))
    assert [next(values), next(values)] == [1, 2]
    with pytest.raises(kind, match=cause):
        next(values)
    with pytest.raises(kind, match=cause):
        client.predict("probe", ("yield", [1, step]))


def test_a_caller_that_leaves_frees_the_worker(client):
    for value in client.stream("probe", ("endless", 0.02), timeout=None):
        if value[0] == 3:
            break
    state, count = client.predict("probe", ("kept",))
    assert state == "closed"
    assert 3 <= count < 500


def test_an_async_caller_that_leaves_frees_the_worker(server, direct):
    async def main():
        async with tensorferry.AsyncClient(server.address, direct=direct) as client:
            async with aclosing(client.stream("probe", ("endless", 0.02))) as values:
                assert (await values.__anext__())[0] == 0
            return await client.predict("probe", ("kept",), timeout=20)

    assert asyncio.run(main())[0] == "closed"


def test_an_endless_list_stops_at_the_deadline(client):
    with pytest.raises(tensorferry.Timeout):
        client.predict("probe", ("endless", 0.02), timeout=0.5)
    assert client.predict("probe", ("kept",))[0] == "closed"


def test_a_streams_timeout_is_the_wait_for_each_value(server, client, direct):
    request = ("yield", [("sleep", 0.3)] * 4 + [("sleep", 1.5)])
    values = client.stream("probe", request, timeout=0.9)
    time.sleep(1)
    assert [next(values) for _ in range(4)] == [None] * 4
    with pytest.raises(tensorferry.Timeout, match=r"no next value within 0\.9 s"):
        next(values)

    async def main():
        async with tensorferry.AsyncClient(server.address, direct=direct) as twin:
            await twin.wait_ready("probe")
            with pytest.raises(TimeoutError, match="no first value"):
                await twin.stream("probe", ("sleep", 0.5), timeout=0.1).__anext__()

    asyncio.run(main())


def test_streams_in_a_batch_do_not_share_what_forward_leaves_on_the_handler(client):
    def take(request):
        return list(client.stream("batched", request))

    with ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(take, [("prefill", n * 100) for n in range(4)]))
    assert streams == [[n, n + 1, n + 2] for n in (0, 100, 200, 300)]


def test_an_endless_generator_is_bounded_without_a_deadline(client):
    with pytest.raises(tensorferry.TooLarge, match=r"10,000 of them.*client\.stream"):
        client.predict("probe", ("endless", 0), timeout=None)


def test_a_stream_is_bounded_in_bytes_only_where_the_server_would_buffer_it(
    client, engine, tmp_path
):
    """The third value waits for the reader, as Ray does not, so that few are ever unread."""
    large = "zeros", 100 * 2**20
    steps = [large, large, ("await_file", str(tmp_path / "go")), large]
    values = client.stream("probe", ("yield", steps))
    assert len(list(itertools.islice(values, 2))) == 2
    (tmp_path / "go").touch()
    assert next(values) is None
    if engine != "torchserve":
        assert [len(value) for value in values] == [100 * 2**20]
    else:
        with pytest.raises(tensorferry.TooLarge, match=r"the stream takes|max_response_size"):
            next(values)


def test_streams_in_a_batch_end_one_by_one(client):
    def take(request):
        return list(client.stream("batched", request))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(take, [("echo", 0)] * 4))  # now the handler is known, and needs no greeting
        first = pool.submit(take, ("yield", [1, 2]))
        failing = pool.submit(take, ("yield", [1, ("raise", "alone")]))
        time.sleep(0.3)
        endless = client.stream("batched", ("endless", 0.02))
        unary = pool.submit(client.predict, "batched", ("status",))
        next(endless)
        assert first.result(10) == [1, 2]
        assert "alone" in str(failing.exception(10))
        endless.close()
        assert unary.result()["batch"] == 4
        assert list(pool.map(take, [("echo", 0)] * 4)) == [[0]] * 4  # so the endless one has ended


def test_another_kind_of_handler_is_never_streamed_from(client, direct):
    with pytest.raises(tensorferry.InvalidInput, match="only a TensorHandler can stream"):
        list(client.stream("decoding", 1))
    assert {name for name, *_ in client.rpcs} == (set() if direct else {"Predictions"})
