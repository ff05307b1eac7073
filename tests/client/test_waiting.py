"""Staying awake through short waits. The clock is a stand-in, so nothing is timed."""

import socket
import types

import pytest

from tensorferry import sockets


class World:
    """Data arrives at `arrives_at`. A yield takes `yield_s`, and a sleep ends with the data."""

    now = 100.0
    yield_s = 1e-5

    def wait(self, seconds, *, may_stay_awake=True):
        """How long it was awake."""
        self.arrives_at = self.now + seconds
        self.awake = 0
        self.input.wait(None, may_stay_awake)
        assert self.now >= self.arrives_at
        return self.awake

    def poll(self, milliseconds):
        if milliseconds is None:
            self.now = max(self.now, self.arrives_at)
        return self.now >= self.arrives_at

    def give_way(self):
        self.now += self.yield_s
        self.awake += self.yield_s


@pytest.fixture
def world(monkeypatch):
    world = World()
    poll = types.SimpleNamespace(register=lambda *_: None, poll=world.poll)
    monkeypatch.setattr(sockets, "select", types.SimpleNamespace(poll=lambda: poll, POLLIN=1))
    monkeypatch.setattr(sockets, "time", types.SimpleNamespace(monotonic=lambda: world.now))
    monkeypatch.setattr(sockets, "os", types.SimpleNamespace(sched_yield=world.give_way))
    with socket.socket() as connection:
        world.input = sockets.Input(connection)
        yield world


def test_only_a_short_wait_keeps_it_awake_and_only_for_a_millisecond(world):
    assert world.wait(0.0002) == 0
    assert world.wait(0.0002) == pytest.approx(0.0002, abs=2e-5)
    assert world.wait(0.0002, may_stay_awake=False) == 0
    assert world.wait(60) == pytest.approx(0.001, abs=2e-5)
    assert world.wait(60) == 0


def test_on_a_busy_core_few_waits_are_delayed(world):
    world.yield_s = 0.003
    delayed = sum(world.wait(0.0002) > 0 for _ in range(5000))
    assert 0 < delayed < 25
    world.yield_s = 1e-5
    world.wait(2)
    world.wait(0.0002)
    assert world.wait(0.0002) > 0
