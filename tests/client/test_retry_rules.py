"""How often a call is tried again."""

import pytest

from tensorferry import Unavailable
from tensorferry.client.call import Call
from tensorferry.client.retries import NotSent, QueueFull, Retries, WorkerDied
from tensorferry.protocol.failures import DeviceFailed


@pytest.mark.parametrize("allowed", [1, 8])
def test_a_lost_device_is_retried_three_times_at_no_cost_in_retries(allowed):
    retries = Retries(Call("m", None, timeout=None), allowed)
    assert retries.pause_after(DeviceFailed("lost")) > 2
    for _ in range(allowed):
        assert retries.pause_after(NotSent("down")) <= 2
    assert min(retries.pause_after(DeviceFailed("lost")) for _ in range(2)) > 2
    with pytest.raises(Unavailable, match=rf"^lost \(tried {allowed + 4} times\)$"):
        retries.pause_after(DeviceFailed("lost"))


def test_a_lost_device_is_not_retried_without_retries():
    with pytest.raises(Unavailable, match=r"^lost$"):
        Retries(Call("m", None, timeout=None), 0).pause_after(DeviceFailed("lost"))


def test_a_full_queue_is_waited_out_after_the_budget_is_used():
    retries = Retries(Call("m", None, timeout=None), 2)
    retries.pause_after(WorkerDied("died"))
    assert all(0 < retries.pause_after(QueueFull("full")) <= 2 for _ in range(50))
    with pytest.raises(Unavailable, match=r"^died"):
        retries.pause_after(WorkerDied("died"))


def test_a_full_queue_is_not_waited_out_without_retries():
    with pytest.raises(Unavailable, match=r"^full$"):
        Retries(Call("m", None, timeout=None), 0).pause_after(QueueFull("full"))
