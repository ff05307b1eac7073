"""ModelStreamInfer."""

import asyncio
import threading

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio

from tensorferry import serve
from tests.served.helpers import eventually
from tests.triton.helpers import KEY, Replies, X, action, connect, inputs, request, typed

WITH_END = {"triton_enable_empty_final_response": True}


def counting(n, **options):
    return request("count", typed("n", "INT32", [1], int_contents=[n]), **options)


def echoing(n, **options):
    argument = typed("argument", "INT32", [1], int_contents=[n])
    return request("probe", action("echo"), argument, **options)


def outline(reply):
    """Its request's id, its value or its error, and whether it is that request's last."""
    response = reply.infer_response
    values = [np.frombuffer(raw, np.int32).item() for raw in response.raw_output_contents]
    flag = response.parameters["triton_final_response"]
    assert flag.HasField("bool_param")
    return response.id, reply.error_message or values, flag.bool_param


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (counting(2, id="a"), [("a", [0], False), ("a", [1], False)]),
        (counting(1, id="a", **WITH_END), [("a", [0], False), ("a", [], True)]),
        (counting(0, id="a", **WITH_END), [("a", [], True)]),
        (counting(0), []),
        (
            counting(-1, id="a", **WITH_END),
            [("a", [0], False), ("a", "ValueError: negative", True)],
        ),
        (echoing(7, id="a"), [("a", [7], True)]),
        (echoing(7, id="a", **WITH_END), [("a", [7], True)]),
    ],
)
def test_each_reply_says_whether_it_is_the_last(stub, sent, expected):
    assert list(map(outline, stub.ModelStreamInfer(iter([sent])))) == expected


def test_replies_keep_their_order_and_a_bad_request_fails_alone(stub):
    slow = request(
        "probe", action("slow_count"), typed("argument", "INT64", [], int64_contents=[1])
    )
    slow.model_version = "2"
    sent = [slow, request("absent", id="b"), request("pair", id="c"), echoing(4, id="d")]
    replies = list(stub.ModelStreamInfer(iter(sent)))
    assert [reply.infer_response.id for reply in replies] == ["", "b", "c", "d"]
    assert [reply.error_message[:15] for reply in replies] == [
        "",
        "Model not found",
        "inputs: missing",
        "",
    ]


def test_a_caller_may_ask_for_an_error_to_end_the_stream(stub):
    replies = stub.ModelStreamInfer(iter([counting(-1)]), metadata=[("triton_grpc_error", "true")])
    assert outline(next(replies)) == ("", [0], False)
    with pytest.raises(grpc.RpcError) as caught:
        next(replies)
    assert (caught.value.code().name, caught.value.details()) == (
        "INTERNAL",
        "ValueError: negative",
    )


def test_more_requests_than_a_queue_holds_wait_their_turn(server):
    replies = Replies()
    with connect(server, triton) as client:
        client.start_stream(replies, compression_algorithm="gzip")
        rows = np.tile(X, (50, 1))
        for n in range(300):
            client.async_stream_infer("pair", inputs(triton, x=rows + n))
        doubled = [reply.as_numpy("twice") for reply in replies.take(300)]
    np.testing.assert_array_equal(doubled, [(rows + n) * 2 for n in range(300)])


def test_asyncio(server):
    async def requests():
        for n in (2, 3):
            tensors = inputs(triton, n=np.array([n], np.int32))
            yield {"model_name": "count", "inputs": tensors, "request_id": str(n)}

    async def call():
        values = {"2": [], "3": []}
        async with connect(server, tritonclient.grpc.aio) as client:
            async for result, _ in client.stream_infer(requests()):
                values[result.get_response().id] += result.as_numpy("i").tolist()
        return values

    assert asyncio.run(call()) == {"2": [0, 1], "3": [0, 1, 2]}


def test_cancelling_closes_the_generator(server, stub):
    done = threading.Event()

    def requests():
        yield request(
            "probe", action("endless"), typed("argument", "INT64", [], int64_contents=[0])
        )
        done.wait()

    replies = stub.ModelStreamInfer(requests())
    assert not next(replies).error_message
    replies.cancel()
    done.set()
    with server.client() as ours:
        assert eventually(lambda: isinstance(ours.predict("probe", ("kept",)), tuple))


def test_a_stream_needs_the_key(server):
    replies = Replies()
    with triton.InferenceServerClient(server.address) as client:
        client.start_stream(replies)
        assert replies.take(1)[0].status() == "StatusCode.PERMISSION_DENIED"


def test_an_open_stream_is_told_when_the_server_stops(archives):
    replies = Replies()
    with serve(archives["pair"], engine="native", key=KEY) as server:
        client = connect(server, triton)
        client.start_stream(replies)
        client.async_stream_infer("pair", inputs(triton, x=X))
        assert replies.take(1)[0].as_numpy("twice").shape == X.shape
    [error] = replies.take(1)
    client.close()
    assert error.status() == "StatusCode.UNAVAILABLE"
    assert "the server is stopping" in error.message()


def test_a_handler_with_its_own_preprocess(stub):
    tensors = action("any"), typed("value", "INT32", [1], int_contents=[7])
    sent = request("wrapping", *tensors, **WITH_END)
    assert np.frombuffer(stub.ModelInfer(sent).raw_output_contents[0], np.int32) == 7
    assert list(map(outline, stub.ModelStreamInfer(iter([sent] * 2)))) == [("", [7], True)] * 2
