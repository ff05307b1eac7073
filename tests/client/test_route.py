"""The client's choice of way, with no server."""

import pytest

from tensorferry import DecodeError, InferenceError, TooLarge, Unavailable
from tensorferry.client.grpc.route import Route, Send, Trip, Way
from tensorferry.client.retries import ReplyLost, refused
from tensorferry.protocol.notices import CHUNKS, HELD, NOT_HERE, SHARED, UNREAD
from tensorferry.protocol.replies import Reply

MIB = 2**20
READY = {"tensorferry": "0"}
WHOLE, GREETING = (Send.REQUEST, Way.WHOLE), (Send.GREETING, Way.WHOLE)
BY_REFERENCE, OFFERING = (Send.REQUEST, Way.SHARED_BOTH), (Send.REQUEST, Way.SHARED_REPLY)
IN_CHUNKS, FETCH = (Send.REQUEST, Way.CHUNKS), (Send.TICKET, Way.CHUNKS)


def held(size):
    return Reply(size, None, HELD, {"ticket": "t"})


def steps(route, request_size, *outcomes, now=0):
    """What the route does when its steps meet these outcomes, the last of which ends the trip."""
    trip, taken, ends = Trip(request_size), [], []
    for outcome in outcomes:
        step = route.next_step(trip, now)
        report = route.failed if isinstance(outcome, Exception) else route.replied
        taken.append((step.send, step.way))
        ends.append(report(trip, step, outcome, now))
    assert ends == [False] * (len(outcomes) - 1) + [True]
    return taken


def test_a_large_reply_is_fetched_once_and_then_expected():
    route = Route(shared_memory=False)
    assert steps(route, 10, held(4 * MIB), Reply(4 * MIB, 1, CHUNKS)) == [WHOLE, FETCH]
    assert steps(route, 10, Reply(100, 1)) == [IN_CHUNKS]
    assert steps(route, 10, Reply(100, 1)) == [WHOLE]


def test_a_ticket_is_tried_until_it_reaches_its_worker():
    outcomes = held(4 * MIB), Reply(0, None, NOT_HERE), Reply(4 * MIB, 1, CHUNKS)
    assert steps(Route(False), 10, *outcomes) == [WHOLE, FETCH, FETCH]


def test_another_handler_is_never_streamed_from():
    route = Route(shared_memory=False)
    assert [steps(route, 10, Reply(9 * MIB, 1)) for _ in range(2)] == [[WHOLE]] * 2


@pytest.mark.parametrize(
    ("answer", "then"),
    [(Reply(99, READY), IN_CHUNKS), (Reply(99, "?"), WHOLE), (InferenceError("?"), WHOLE)],
)
def test_old_knowledge_is_checked_before_streaming(answer, then):
    route = Route(shared_memory=False)
    steps(route, 10, held(4 * MIB), Reply(4 * MIB, 1, CHUNKS))
    assert steps(route, 10, answer, Reply(4 * MIB, 1), now=60) == [GREETING, then]


def test_a_request_goes_by_reference_only_after_proof():
    route = Route(shared_memory=None)
    assert steps(route, MIB, Reply(100, 1, SHARED)) == [OFFERING]
    assert steps(route, MIB, Reply(100, 1, SHARED)) == [BY_REFERENCE]
    assert steps(route, 10, Reply(100, 1)) == [WHOLE]


@pytest.mark.parametrize("outcome", [Reply(100, "of the reference"), InferenceError("?")])
def test_an_answer_to_the_reference_is_never_the_result(outcome):
    route = Route(shared_memory=None)
    steps(route, MIB, Reply(100, 1, SHARED))
    assert steps(route, MIB, outcome, Reply(100, 1)) == [BY_REFERENCE, OFFERING]


def test_a_reply_that_outgrows_its_segment_is_not_asked_for_again():
    route = Route(shared_memory=None)
    steps(route, MIB, Reply(100, 1, SHARED))
    assert steps(route, MIB, Reply(9 * MIB, 1)) == [BY_REFERENCE]


def test_memory_that_is_refused_is_offered_again_only_after_a_minute():
    route = Route(shared_memory=None)
    steps(route, MIB, Reply(100, 1, SHARED))
    assert steps(route, MIB, Reply(0, None, UNREAD), Reply(100, 1)) == [BY_REFERENCE, WHOLE]
    assert steps(route, MIB, Reply(100, 1), now=59) == [WHOLE]
    assert steps(route, MIB, Reply(100, 1), now=61) == [OFFERING]


def test_required_memory_fails_with_the_workers_reason():
    with pytest.raises(Unavailable, match="shared_memory=True, but it is off"):
        steps(Route(True), 10, Reply(99, READY | {"no_shared_memory": "it is off"}))


def test_a_request_that_the_frontend_refuses_tries_shared_memory():
    refusal = refused(TooLarge("cut off"))
    outcomes = refusal, Reply(99, READY, SHARED), Reply(100, 1, SHARED)
    assert steps(Route(None), 9 * MIB, *outcomes)[-1] == BY_REFERENCE
    with pytest.raises(TooLarge, match="cut off"):
        steps(Route(None), 9 * MIB, refusal, Reply(99, READY), None)


def test_a_reply_that_is_too_large_is_not_asked_for_again():
    with pytest.raises(TooLarge, match="the reply"):
        steps(Route(None), 10, TooLarge("the reply"), None)


def test_our_handlers_error_and_an_unknown_notice_end_the_call():
    error = InferenceError("the model's")
    error.request_id = "7"
    with pytest.raises(InferenceError):
        steps(Route(None), MIB, error)
    with pytest.raises(DecodeError, match="unknown notice"):
        steps(Route(None), 10, Reply(0, None, "new"))


def test_a_lost_reply_is_never_asked_of_the_model_again():
    route, trip = Route(False), Trip(10)
    route.replied(trip, route.next_step(trip, 0), held(4 * MIB), 0)

    def keep_fetching():
        while (step := route.next_step(trip, 0)).send is Send.TICKET:
            route.replied(trip, step, Reply(0, None, NOT_HERE), 0)

    with pytest.raises(ReplyLost):
        keep_fetching()
