"""The client's choice of way, with no server."""

import pytest

from tensorferry import DecodeError, InferenceError, TooLarge, Unavailable
from tensorferry.client.direct.holder import LeaseHolder, Reach
from tensorferry.client.retries import Declined, ReplyLost, Unreachable, WorkerDied, refused
from tensorferry.client.route import Route, Send, Trip, Way
from tensorferry.protocol.leases import Lease, NoLease, Worker
from tensorferry.protocol.notices import CHUNKS, HELD, NOT_HERE, SHARED, UNREAD
from tensorferry.protocol.replies import Reply

MIB = 2**20
READY = {"tensorferry": "0"}
WHOLE, GREETING = (Send.REQUEST, Way.WHOLE), (Send.GREETING, Way.WHOLE)
BY_REFERENCE, OFFERING = (Send.REQUEST, Way.SHARED_BOTH), (Send.REQUEST, Way.SHARED_REPLY)
IN_CHUNKS, FETCH = (Send.REQUEST, Way.CHUNKS), (Send.TICKET, Way.CHUNKS)


def route_for(shared_memory=None, direct=False, **reach):
    reach = {"host": "server", "may_be_local": shared_memory is not False} | reach
    obstacle = "it is turned off" if direct is False else None
    return Route(shared_memory, direct, LeaseHolder(Reach(**reach, obstacle=obstacle)))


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
    route = route_for(shared_memory=False)
    assert steps(route, 10, held(4 * MIB), Reply(4 * MIB, 1, CHUNKS)) == [WHOLE, FETCH]
    assert steps(route, 10, Reply(100, 1)) == [IN_CHUNKS]
    assert steps(route, 10, Reply(100, 1)) == [WHOLE]


def test_a_ticket_is_tried_until_it_reaches_its_worker():
    outcomes = held(4 * MIB), Reply(0, None, NOT_HERE), Reply(4 * MIB, 1, CHUNKS)
    assert steps(route_for(False), 10, *outcomes) == [WHOLE, FETCH, FETCH]


def test_another_handler_is_never_streamed_from():
    route = route_for(shared_memory=False)
    assert [steps(route, 10, Reply(9 * MIB, 1)) for _ in range(2)] == [[WHOLE]] * 2


@pytest.mark.parametrize(
    ("answer", "then"),
    [(Reply(99, READY), IN_CHUNKS), (Reply(99, "?"), WHOLE), (InferenceError("?"), WHOLE)],
)
def test_old_knowledge_is_checked_before_streaming(answer, then):
    route = route_for(shared_memory=False)
    steps(route, 10, held(4 * MIB), Reply(4 * MIB, 1, CHUNKS))
    assert steps(route, 10, answer, Reply(4 * MIB, 1), now=60) == [GREETING, then]


def test_a_request_goes_by_reference_only_after_proof():
    route = route_for(shared_memory=None)
    assert steps(route, MIB, Reply(100, 1, SHARED)) == [OFFERING]
    assert steps(route, MIB, Reply(100, 1, SHARED)) == [BY_REFERENCE]
    assert steps(route, 10, Reply(100, 1)) == [WHOLE]


@pytest.mark.parametrize("outcome", [Reply(100, "of the reference"), InferenceError("?")])
def test_an_answer_to_the_reference_is_never_the_result(outcome):
    route = route_for(shared_memory=None)
    steps(route, MIB, Reply(100, 1, SHARED))
    assert steps(route, MIB, outcome, Reply(100, 1)) == [BY_REFERENCE, OFFERING]


def test_memory_that_is_refused_is_offered_again_only_after_a_minute():
    route = route_for(shared_memory=None)
    steps(route, MIB, Reply(100, 1, SHARED))
    assert steps(route, MIB, Reply(0, None, UNREAD), Reply(100, 1)) == [BY_REFERENCE, WHOLE]
    assert steps(route, MIB, Reply(100, 1), now=59) == [WHOLE]
    assert steps(route, MIB, Reply(100, 1), now=61) == [OFFERING]


def test_required_memory_fails_with_the_workers_reason():
    with pytest.raises(Unavailable, match="shared_memory=True, but it is off"):
        steps(route_for(True), 10, Reply(99, READY | {"no_shared_memory": "it is off"}))


def test_a_request_that_the_frontend_refuses_tries_shared_memory():
    refusal = refused(TooLarge("cut off"))
    outcomes = refusal, Reply(99, READY, SHARED), Reply(100, 1, SHARED)
    assert steps(route_for(None), 9 * MIB, *outcomes)[-1] == BY_REFERENCE
    with pytest.raises(TooLarge, match="cut off"):
        steps(route_for(None), 9 * MIB, refusal, Reply(99, READY), None)


def test_a_reply_that_is_too_large_is_not_asked_for_again():
    with pytest.raises(TooLarge, match="the reply"):
        steps(route_for(None), 10, TooLarge("the reply"), None)


def test_our_handlers_error_and_an_unknown_notice_end_the_call():
    error = InferenceError("the model's")
    error.request_id = "7"
    with pytest.raises(InferenceError):
        steps(route_for(None), MIB, error)
    with pytest.raises(DecodeError, match="unknown notice"):
        steps(route_for(None), 10, Reply(0, None, "new"))


def test_a_lost_reply_is_never_asked_of_the_model_again():
    route, trip = route_for(False), Trip(10)
    route.replied(trip, route.next_step(trip, 0), held(4 * MIB), 0)

    def keep_fetching():
        while (step := route.next_step(trip, 0)).send is Send.TICKET:
            route.replied(trip, step, Reply(0, None, NOT_HERE), 0)

    with pytest.raises(ReplyLost):
        keep_fetching()


FIRST, SECOND = Worker("a" * 32, 7100), Worker("b" * 32, 7101)
LEASE = Lease(bytes(32), 1.0, (FIRST, SECOND), False, 2**28)


def leased(**options):
    route = route_for(**{"direct": None} | options)
    route.holder.answered(LEASE, asked_at=10, now=10.2)
    return route


def test_a_lease_counts_from_when_it_was_asked_for():
    first = route_for(direct=None).next_step(Trip(10), 0)
    assert (first.lease, first.asks_for_lease) == (None, True)
    route = leased()
    assert [route.next_step(Trip(10), now).lease for now in (10.9, 11.1)] == [LEASE, None]
    assert [route.holder.needs_renewal(now) for now in (10.4, 10.6)] == [False, True]
    assert route_for(direct=False).next_step(Trip(10), 0).asks_for_lease is False


def test_an_older_answer_does_not_replace_a_newer_one():
    route = leased()
    route.holder.answered(LEASE._replace(token=b"old"), asked_at=9.9, now=10.3)
    assert route.holder.live(10.4) == LEASE


def test_a_declined_call_takes_predictions_and_the_next_goes_direct():
    route, trip = leased(), Trip(10)
    assert not route.failed(trip, route.next_step(trip, 10.3), Declined("?"), 10.3)
    assert route.next_step(trip, 10.3).lease is None
    assert route.next_step(Trip(10), 10.3).lease == LEASE


def test_after_a_workers_death_a_greeting_goes_before_the_next_request():
    route = leased(shared_memory=False)
    with pytest.raises(WorkerDied):
        steps(route, 10, WorkerDied(), now=10.3)
    route.forget()
    outcomes = WorkerDied(), Reply(99, READY), Reply(100, 1)
    assert steps(route, 10, *outcomes, now=10.4) == [GREETING, GREETING, WHOLE]


def test_an_unreachable_worker_is_remembered_and_a_new_one_is_tried():
    route, trip = leased(), Trip(10)
    for worker, left in ((FIRST, LEASE._replace(workers=(SECOND,))), (SECOND, None)):
        route.failed(trip, route.next_step(trip, 10.3), Unreachable([worker], "refused"), 10.3)
        assert route.next_step(trip, 10.3).lease == left
    route.holder.answered(LEASE, 11, 11)
    assert (route.holder.live(11), route.holder.should_ask(12)) == (None, False)
    restarted = Worker("c" * 32, 7100)
    route.holder.answered(LEASE._replace(workers=(SECOND, restarted)), 13, 13)
    assert route.holder.live(13).workers == (restarted,)
    route.holder.answered(LEASE, 80, 80)
    assert route.holder.live(80) == LEASE


@pytest.mark.parametrize(
    ("offer", "reach", "why"),
    [
        (None, {}, "not a TensorHandler"),
        (NoLease("it is off"), {}, "it is off"),
        (LEASE, {"uses_tls": True}, "only one of the client and the worker uses TLS"),
        (LEASE._replace(workers=(Worker("a", None),)), {"may_be_local": False}, "no direct ports"),
    ],
)
def test_a_required_direct_path_fails_before_the_model_runs(offer, reach, why):
    route, trip = route_for(direct=True, **reach), Trip(10)
    step = route.next_step(trip, 0)
    assert (step.send, step.asks_for_lease) == (Send.GREETING, True)
    route.holder.answered(offer, 0, 0)
    route.replied(trip, step, Reply(99, READY, SHARED), 0)
    with pytest.raises(Unavailable, match=f"direct=True, but .*{why}"):
        route.next_step(trip, 0)


@pytest.mark.parametrize("offer", [LEASE, NoLease("the model is slow", for_now=True)])
def test_a_required_direct_path_never_waits_for_a_lease(offer):
    route = route_for(direct=True)
    route.holder.answered(offer, 0, 0)
    step = route.next_step(Trip(10), 5)
    assert (step.send, step.lease, step.asks_for_lease) == (Send.REQUEST, None, True)
